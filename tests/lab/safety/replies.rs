//! A reply takes effect at once, whatever else hbp does to the guest meanwhile.

use hbp::strategy;
use tokio::sync::{mpsc, oneshot};

use super::tiny::{self, REPLACED, SITE};

/// Xen skips a vCPU's next resume when a view loses an entry. The vCPU then traps again, or runs on
/// and gets these registers in the middle of other code.
#[tokio::test]
#[ignore = "needs the lab"]
async fn registers_are_set_although_a_shadow_is_removed_while_the_vcpu_waits() {
    let (_guest, mut xen) = tiny::boot(tiny::builder());
    let hbp = hbp::attach("tiny").find_kernel(false).await.unwrap();
    let other = hbp.breakpoint(REPLACED).strategy(strategy::Switch);
    let mut other = other.on_hit(|_| Ok(())).await.unwrap();
    let (waiting, mut gates) = mpsc::unbounded_channel();
    let returns_seven = hbp.breakpoint(SITE).on_hit_async(move |hit| {
        let (open, gate) = oneshot::channel();
        waiting.send(open).unwrap();
        async move {
            gate.await.unwrap();
            let skip_mov = hit.with(|hit| {
                let registers = hit.registers_mut();
                (registers.rax, registers.rip) = (7, SITE.0 + 5);
                Ok(())
            });
            skip_mov.await
        }
    });
    let mut returns_seven = returns_seven.await.unwrap();
    tiny::order(&mut xen, SITE, 1);
    let open = gates.recv().await.unwrap();
    other.remove().await;
    open.send(()).unwrap();
    assert_eq!((tiny::sum_of(&mut xen, 1), hbp.stats().await.hits), (7, 1));

    returns_seven.remove().await;
    assert_eq!(tiny::call(&mut xen, SITE, 2), 10);
    assert_eq!(
        hbp.stats().await.breakpoints,
        1,
        "the shadow is out of the view"
    );
}
