use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use hbp_core::{ErrorKind, Event};
use hbp_lab::{Guest, xl};
use hbp_xen::Xen;

use crate::rig::{JOURNALS, PLAIN, Rig, Run};

fn free_mib() -> u64 {
    xl("info free_memory").parse().unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn detaching_in_mid_step_harms_nothing_and_frees_the_buffers() {
    Rig::new().close();
    let before = free_mib();
    // The guest spends nearly all its time in Xen's steps, so most of these interrupt one.
    for round in 0..12 {
        let mut rig = Rig::new();
        rig.record(&[PLAIN], &[]);
        rig.program.as_mut().unwrap().send_line("plain 1000");
        sleep(Duration::from_millis(5 + round));
        rig.close();
    }
    // Leaked, they would come to 6 MiB.
    assert!(free_mib() + 2 > before);
}

#[test]
#[ignore = "needs the lab"]
fn a_dead_monitor_is_recovered_from_whether_or_not_its_buffer_has_filled() {
    for wait in [10, 500] {
        let mut rig = Rig::new();
        rig.record(&[PLAIN], &[]);
        let mut program = rig.program.take().unwrap();
        program.send_line("threads 5000");
        // Dropping the connection undoes nothing, just as SIGKILL does not.
        drop(rig);
        sleep(Duration::from_millis(wait));
        assert!(
            hbp_views::recover(&mut Xen::open("guest").unwrap(), Path::new(JOURNALS))
                .unwrap()
                .needed
        );
        program.wait().into_text().unwrap();
    }
    let mut rig = Rig::new();
    assert_eq!(rig.run("plain 3").hits.len(), 3, "the old table is gone");
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_destroyed_guest_goes_away_and_leaves_its_last_records() {
    let guest = Guest::builder("doomed").create();
    let (id, mut rig) = (guest.id(), Rig::on(&guest));
    rig.record(&[PLAIN], &[]);
    rig.program.as_mut().unwrap().send_line("plain 1000000");
    rig.ledger
        .transport()
        .next_event(&mut Event::default(), None)
        .unwrap();
    guest.destroy();
    let gone = std::iter::repeat_with(|| {
        rig.ledger
            .transport()
            .next_event(&mut Event::default(), None)
    })
    .find_map(Result::err);
    assert_eq!(gone.unwrap().kind(), ErrorKind::GuestGone);
    let mut run = Run::default();
    rig.drain(&mut run);
    assert!(!run.order.is_empty() && run.numbers().into_iter().eq(0..run.order.len() as u64));
    sleep(Duration::from_millis(300));
    assert!(
        hbp_xen::domains()
            .unwrap()
            .iter()
            .all(|domain| domain.id != id),
        "a page keeps it alive"
    );
    rig.ledger.abandon();
}
