use std::time::{Duration, SystemTime};

use hbp_core::fast_path::{Base, Fetch};
use hbp_core::{Event, Gfn, GuestMemory, Root, ViewId};
use hbp_views::Claim;
use hbp_xen::Xen;

use crate::raw::Raw;
use crate::rig::{NOP, PLAIN, Rig, Run, STORE, WORD};

const RDI: Base = Base::Register(7);

fn string_behind_rdi(required: bool) -> [Fetch; 2] {
    let mut string = Fetch::new(Base::Fetched(0), 0, 64);
    (string.string, string.required) = (true, required);
    [Fetch::new(RDI, 0, 8), string]
}

#[test]
#[ignore = "needs the lab"]
fn a_record_has_what_the_event_would_have_had() {
    let mut rig = Rig::new();
    let hit = rig.run("plain 1").hits.remove(0).registers;
    rig.record(&[PLAIN], &[]);
    let before = SystemTime::now() - Duration::from_millis(1);
    let run = rig.run("plain 1");
    let (record, recorded) = (&run.records[0], &run.records[0].registers);
    assert_eq!(
        (run.records.len(), run.hits.len(), record.tag),
        (1, 0, PLAIN as u32)
    );
    assert_eq!((recorded.rip, recorded.cpl), (rig.addresses[PLAIN].0, 3));
    assert_eq!(
        (recorded.rsp, recorded.rdi, recorded.rsi, recorded.root()),
        (hit.rsp, hit.rdi, hit.rsi, hit.root())
    );
    assert!((before..SystemTime::now()).contains(&record.time));
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn none_of_100_000_is_lost_and_wakings_are_rare() {
    let mut rig = Rig::new();
    let mut bytes = [0; 16];
    rig.ledger.read(rig.addresses[PLAIN].1, &mut bytes).unwrap();
    rig.emulate = Some(bytes);
    let emulated = rig.run("plain 200");
    rig.record(&[PLAIN], &[]);
    let recorded = rig.run("plain 100000");
    assert!(recorded.numbers().into_iter().eq(0..100_000));
    assert!(
        recorded.hits.len() + recorded.batches < 1000,
        "{} hits, {} batches",
        recorded.hits.len(),
        recorded.batches
    );
    println!(
        "ticks a hit: {} emulated, {} recorded",
        emulated.ticks / 200,
        recorded.ticks / 100_000
    );
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_nop_is_skipped_and_so_needs_no_step_view() {
    let mut rig = Rig::new();
    let mut table = rig.table(&[NOP], &[]);
    table.step_view = ViewId(9);
    rig.ledger.set_fast_path_sites(&table).unwrap();
    let run = rig.run("nop 50");
    assert!(run.hits.is_empty() && run.numbers().into_iter().eq(0..50));
    assert_eq!(run.records[0].registers.rip, rig.addresses[NOP].0);
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_frame_that_has_been_replaced_is_read_anew() {
    const MOVE_FRAME: u64 = 2;
    const UNMAPPED: u64 = 0xffff_8000_0000_0000;
    let guest = hbp_lab::Guest::builder("replaced").create();
    let (mut rig, raw, frame) = (Rig::on(&guest), Raw::new(guest.id()), Gfn(0x20_0000));
    raw.xc("xc_domain_setmaxmem", [1 << 22]);
    let mut table = rig.table(&[PLAIN], &[Fetch::new(RDI, UNMAPPED, 8)]);
    table.kernel_root = Some(Root::from_cr3(frame.at(0).0));
    rig.ledger.set_fast_path_sites(&table).unwrap();
    for round in 1..=2 {
        // The frame is every table of the walk, and the data too.
        let (entry, mut frames) = ((frame.at(0).0 | round << 9 | 1).to_le_bytes(), [frame.0]);
        raw.xc(
            "xc_domain_populate_physmap_exact",
            [1, 0, 0, frames.as_mut_ptr() as u64],
        );
        let mut memory = Xen::open(guest.name()).unwrap();
        memory.write(frame.at(0), &entry.repeat(512)).unwrap();
        assert_eq!(rig.run("plain 1").records[0].copy(0).unwrap().1, entry);
        raw.xc(
            "xc_domain_add_to_physmap",
            [MOVE_FRAME, frame.0, frame.0 + round],
        );
    }
    assert!(rig.run("plain 1").records[0].copy(0).unwrap().1.is_empty());
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_lone_record_wakes_the_monitor() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &[]);
    rig.start("plain 1");
    assert!(!rig.ledger.next_event(&mut Event::default(), None).unwrap());
    let mut run = Run::default();
    rig.drain(&mut run);
    assert_eq!(run.numbers(), [0]);
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_full_buffer_means_an_event_in_its_place() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &[]);
    rig.lazy = true;
    let run = rig.run("plain 4000");
    assert!(run.numbers().into_iter().eq(0..4000));
    assert!((1..10).contains(&run.hits.len()), "{}", run.hits.len());
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn records_and_events_keep_their_order() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &[]);
    let run = rig.run("mixed 50");
    assert_eq!((run.records.len(), run.hits.len()), (50, 50));
    assert!(
        run.numbers()
            .into_iter()
            .eq((0..100).map(|index| index / 2))
    );
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn two_threads_on_two_vcpus_are_all_recorded() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &[]);
    let run = rig.run("threads 5000");
    let mut numbers = run.numbers();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq((0..10_000).map(|index| index / 2)));
    assert!(
        run.order.iter().any(|&(vcpu, _)| vcpu != run.order[0].0),
        "only one vCPU ran"
    );
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn an_attempt_that_faults_is_an_event_and_its_retry_a_record() {
    let mut rig = Rig::new();
    rig.record(&[STORE], &[]);
    let run = rig.run("fault 20");
    assert_eq!((run.hits.len(), run.records.len()), (20, 20));
    // The same RIP and RSP let the monitor see that it is a retry.
    let (hit, retry) = (&run.hits[0].registers, &run.records[0].registers);
    assert_eq!((hit.rip, hit.rsp), (retry.rip, retry.rsp));
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_violation_in_the_step_hands_the_whole_hit_to_the_monitor() {
    let mut rig = Rig::new();
    rig.record(&[STORE], &[]);
    assert_eq!(rig.run("store 20").records.len(), 20);
    rig.ledger
        .file(rig.addresses[WORD].1.frame(), Claim::Writes);
    rig.ledger.commit(false).unwrap();
    let run = rig.run("store 20");
    assert_eq!(
        (run.records.len(), run.hits.len(), run.violations),
        (0, 20, 20)
    );
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn a_chain_leads_to_a_string_across_pages() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &string_behind_rdi(true));
    let run = rig.run("string 3000");
    assert_eq!(run.order.len(), 3000);
    assert!(
        run.records
            .iter()
            .all(|record| record.copy(1).unwrap().1 == b"straddles\0")
    );
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn absent_memory_shortens_a_copy_and_causes_no_fault() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &string_behind_rdi(false));
    // Had the first hit brought the page in, the second would have found a zero there.
    assert_eq!(rig.run("torn 2").records[1].copy(1).unwrap().1, b"str");
    let null = rig.run("plain 1").records.remove(0);
    assert_eq!(
        (null.copy(0).unwrap().1, null.copy(1).unwrap().1),
        (&[][..], &[][..])
    );
    rig.record(&[PLAIN], &string_behind_rdi(true));
    let run = rig.run("torn 2");
    assert_eq!((run.records.len(), run.hits.len()), (0, 2));
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn the_kernels_gs_base_is_found_from_user_mode() {
    let mut rig = Rig::new();
    rig.record(&[PLAIN], &[Fetch::new(Base::KernelGs, 0, 8)]);
    let record = rig.run("plain 1").records.remove(0);
    let (address, bytes) = record.copy(0).unwrap();
    assert!(address.is_kernel() && bytes.len() == 8);
    rig.close();
}

#[test]
#[ignore = "needs the lab"]
fn an_event_has_the_dr7_that_the_guest_has_just_written() {
    let mut rig = Rig::new();
    let hits = rig.run("debugged 10").hits;
    rig.close();
    let enabled = hits.iter().map(|hit| hit.registers.dr7 & 0xff != 0);
    assert_eq!(Vec::from_iter(enabled), [true, false].repeat(10));
}
