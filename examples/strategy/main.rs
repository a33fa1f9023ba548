//! Runs the conformance suite on a strategy of one's own: on model machines, and then on a Xen
//! domain if one is named. That domain boots the kernel that `hbp-test-guest` writes.

mod run_ahead;

use hbp::hiding;
use hbp::testing::{Suite, check};

use run_ahead::RunAhead;

#[tokio::main]
async fn main() -> hbp::Result<()> {
    check(RunAhead)?;
    println!("it conforms on the models");
    if let Some(domain) = std::env::args().nth(1) {
        let guest = hbp::attach(&domain).find_kernel(false).await?;
        let costs = Suite::on_test_guest(&guest)?.check(RunAhead, hiding::Auto)?;
        println!("it conforms on {domain}: {costs:?}");
        guest.detach().await?;
    }
    Ok(())
}
