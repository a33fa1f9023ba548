//! Page walks, and reads and writes through them, in a few frames that are all tables.

use hbp_core::{AddressSpace, Gpa, GuestMemory, Gva, PAGE_SIZE, Registers, Translations};

use crate::ram::Ram;
use crate::{Target, shown};

const FRAMES: usize = 6;
const SLOTS: [u64; 4] = [0, 1, 256, 511];

/// The input is a paging mode, an address and a length, and then four entries for each frame.
pub(crate) fn target() -> Target {
    let seed = |mode: u64| {
        let entries = (1..=FRAMES as u64).flat_map(|next| [next << 12 | 7; SLOTS.len()]);
        let words = [mode, 0xff0, 32].into_iter().chain(entries);
        words.flat_map(u64::to_le_bytes).collect()
    };
    let mut ram = Ram::new(FRAMES * PAGE_SIZE);
    Target::new((0..4).map(seed).collect(), move |input| {
        let words = input.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let [mode, address, length, ref entries @ ..] = words.collect::<Vec<_>>()[..] else {
            return;
        };
        let frames = (0..FRAMES as u64).map(|frame| Gpa(frame << 12));
        let slots = frames.flat_map(|table| SLOTS.map(|slot| table + slot * 8));
        for (slot, entry) in slots.zip(entries) {
            ram.write(slot, &entry.to_le_bytes()).unwrap();
        }
        check(
            &mut ram,
            mode,
            Gva(address),
            length as usize % (3 * PAGE_SIZE),
        );
        ram.mend();
    })
}

fn check(ram: &mut Ram, mode: u64, address: Gva, length: usize) {
    let mut registers = Registers::default();
    (registers.cr3, registers.cr4) = (mode & !0xfff, (mode & 1) << 12);
    let transitions = if mode & 2 == 0 { 0 } else { u64::MAX };
    let space = AddressSpace::of(&registers).with_transitions(transitions);

    let walk = ram.walk(space, address).unwrap();
    assert!(walk.entries().len() as u64 <= 4 + (mode & 1));
    assert!(
        walk.mapping
            .is_none_or(|to| to.gpa.offset() == address.offset() && to.gpa.0 >> 52 == 0)
    );
    let mut cache = Translations::default();
    cache.insert(
        space,
        address.page(),
        ram.walk(space, address.page()).unwrap(),
        false,
    );
    assert_eq!(cache.get(space, address).unwrap().mapping, walk.mapping);

    let mut bytes = vec![0; length];
    let readable = shown(space.read(ram, address, &mut bytes)).is_some();
    match shown(space.read_until_nul(ram, address, length)) {
        Some(text) => assert!(text.len() <= length && (!readable || bytes.starts_with(&text))),
        None => assert!(!readable),
    }
    let writes = ram.writes();
    let written = shown(space.write(ram, address, &bytes)).is_some();
    assert_eq!(written, readable);
    assert!(
        written || ram.writes() == writes,
        "a failed write changed memory"
    );
}
