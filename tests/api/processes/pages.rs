//! A breakpoint in user space follows its page.

use hbp::{Captures, Gpa, Guest, Gva, News};
use hbp_sim::linux::{Linux, Thread};
use hbp_sim::{Call, Machine, Page};

use super::{call_user, leave, taken, wait_for};
use crate::{DOUBLE, attached};

/// Under a top-level entry of its own, and aligned for the largest page.
const BASE: Gva = Gva(0x1280_4000_0000);
const OFFSET: u64 = 0x3010;
const FUNCTION: Gva = Gva(BASE.0 + OFFSET);
/// In a large page's entry, this bit is not part of the address.
const PAT: u64 = 1 << 12;

struct Rig {
    linux: Linux,
    guest: Guest,
    levels: u32,
    ours: Thread,
    calls: Captures<u64>,
    news: Captures<News>,
}

impl Rig {
    async fn new(five_levels: bool) -> Self {
        let machine = Machine::builder().five_level_paging(five_levels);
        let linux = Linux::builder().boot_on(machine.build().unwrap()).unwrap();
        let (ours, guest) = (
            linux.spawn("ours").unwrap(),
            attached(linux.machine()).await,
        );
        let news = guest.news();
        let calls = guest.breakpoint(FUNCTION).pid(ours.pid());
        let calls = calls.capture(|hit| Ok(hit.arg(0))).await.unwrap();
        let levels = 4 + u32::from(five_levels);
        Self {
            linux,
            guest,
            levels,
            ours,
            calls,
            news,
        }
    }

    /// Fresh frames, with the function at `offset` in them.
    fn code(&self, frames: u64, offset: u64) -> Gpa {
        let machine = self.linux.machine();
        let start = machine.allocate(frames).unwrap().at(0);
        machine.write_physical(start + offset, &DOUBLE).unwrap();
        start
    }

    fn store(&self, at: Gpa, value: u64) {
        let store = Call::store(self.linux.machine().direct(at), value);
        self.linux.init().run(store).unwrap();
    }

    /// Has the guest set the entry at `level` above the last, making tables from the top down.
    fn set_entry(&self, level: u32, value: u64) {
        let (machine, space) = (self.linux.machine(), self.ours.space().unwrap());
        let mut table = space.root().table();
        let slot = |table: Gpa, level: u32| table + (FUNCTION.0 >> (12 + 9 * level) & 511) * 8;
        for above in (level + 1..self.levels).rev() {
            let mut entry = [0; 8];
            machine
                .read_physical(slot(table, above), &mut entry)
                .unwrap();
            let mut entry = u64::from_le_bytes(entry);
            if entry == 0 {
                entry = Page::ANY.entry(FUNCTION, machine.allocate(1).unwrap().at(0));
                self.store(slot(table, above), entry);
            }
            table = Gpa(entry & 0xf_ffff_ffff_f000);
        }
        self.store(slot(table, level), value);
    }

    async fn assert_hit_at(&mut self, at: Gpa) {
        let is_there =
            |news: &News| matches!(news, News::Armed { physical, .. } if *physical == at);
        wait_for(&mut self.news, is_there).await;
        assert_eq!(call_user(&self.ours, FUNCTION, [21]), 42);
        assert_eq!(taken(&mut self.calls), [21]);
    }

    async fn assert_pending(&mut self) {
        wait_for(&mut self.news, |news| matches!(news, News::Pending { .. })).await;
    }

    /// The guest can read and write the frame at no cost.
    async fn assert_released(&self, at: Gpa) {
        let (at, before) = (self.linux.machine().direct(at), self.guest.stats().await);
        let value = self.ours.run(Call::load(at)).unwrap();
        self.ours.run(Call::store(at, value)).unwrap();
        let after = self.guest.stats().await;
        assert_eq!(
            after.events - before.events,
            after.wires_tripped - before.wires_tripped
        );
    }
}

#[tokio::test]
async fn it_is_pending_while_its_page_or_any_table_is_absent() {
    for five_levels in [false, true] {
        let mut rig = Rig::new(five_levels).await;
        rig.assert_pending().await;
        for level in 0..4 {
            let page = rig.code(1, 0x10);
            rig.set_entry(0, Page::CODE.entry(FUNCTION, page));
            rig.assert_hit_at(page + 0x10).await;
            rig.set_entry(level, 0);
            rig.assert_pending().await;
            rig.assert_released(page).await;
        }
        leave(&rig.linux, &rig.guest).await;
    }
}

#[tokio::test]
async fn it_moves_with_a_copy_that_inherits_no_int3() {
    let mut rig = Rig::new(false).await;
    let (old, new) = (rig.code(1, 0x10), rig.code(1, 0x800));
    rig.set_entry(0, Page::CODE.entry(FUNCTION, old));
    rig.assert_hit_at(old + 0x10).await;

    let source = Call::load(rig.linux.machine().direct(old + 0x10));
    let copied = rig.ours.run(source).unwrap();
    assert_eq!(copied.to_le_bytes()[..DOUBLE.len()], DOUBLE);
    rig.store(new + 0x10, copied);
    rig.set_entry(0, Page::CODE.entry(FUNCTION, new));
    rig.assert_hit_at(new + 0x10).await;
    rig.assert_released(old).await;
    assert!(rig.guest.stats().await.accessed_dirty_updates > 0);
}

#[tokio::test]
async fn only_one_frame_of_a_large_page_is_trapped_and_it_may_be_split() {
    let mut rig = Rig::new(false).await;
    let large = rig.code(512, OFFSET);
    rig.set_entry(1, Page::CODE.large().entry(BASE, large) | PAT);
    rig.assert_hit_at(large + OFFSET).await;
    rig.assert_released(large + OFFSET + 0x1000).await;

    let table = rig.linux.machine().allocate(1).unwrap().at(0);
    rig.store(table + 3 * 8, Page::CODE.entry(FUNCTION, large + 0x3000));
    rig.set_entry(1, Page::ANY.entry(BASE, table));
    assert_eq!(call_user(&rig.ours, FUNCTION, [1]), 2);
    assert_eq!(taken(&mut rig.calls), [1]);
    let moved = rig.code(1, 0x10);
    rig.set_entry(0, Page::CODE.entry(FUNCTION, moved));
    rig.assert_hit_at(moved + 0x10).await;
}

#[tokio::test]
async fn a_gigabyte_page_is_followed_too() {
    let mut rig = Rig::new(false).await;
    // The model hands out frames from the sixteenth on.
    let machine = rig.linux.machine();
    machine.write_physical(Gpa(OFFSET), &DOUBLE).unwrap();
    rig.set_entry(2, Page::CODE.huge().entry(BASE, Gpa(0)) | PAT);
    rig.assert_hit_at(Gpa(OFFSET)).await;
}
