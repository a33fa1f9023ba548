//! What kernels keep in memory: symbols, types, processes and loaded libraries.

use hbp_core::{Gpa, GuestMemory};
use hbp_os::Profile;
use hbp_sim::linux::Release;

use crate::guest::Guest;
use crate::ram::Ram;
use crate::{Target, questions};

const RELEASES: [Release; 4] = [Release::V5_10, Release::V6_1, Release::V6_12, Release::V7_0];
/// In the model, kallsyms follows BTF and is shorter than this.
const KALLSYMS_ROOM: usize = 3072;

/// The first byte picks a release. The rest replaces its BTF and kallsyms.
pub(crate) fn kallsyms() -> Target {
    let mut seeds = Vec::new();
    let mut guests = RELEASES.map(|release| {
        let (mut guest, linux) = Guest::linux(release).unwrap();
        let [start, end] = ["__start_BTF", "__stop_BTF"].map(|name| linux.symbol(name).unwrap());
        let machine = linux.machine();
        let at = machine.translate(machine.kernel_space(), start).unwrap();
        let mut seed = vec![seeds.len() as u8; 1 + (end.0 - start.0) as usize + KALLSYMS_ROOM];
        guest.ram.read(at, &mut seed[1..]).unwrap();
        guest.detect(None).unwrap();
        seeds.push(seed);
        (guest, at)
    });
    Target::new(seeds, move |input| {
        let [release, tables @ ..] = input else {
            return;
        };
        let (guest, at) = &mut guests[usize::from(*release) % RELEASES.len()];
        guest.ram.write(*at, tables).unwrap();
        guest.examine(None);
        guest.ram.mend();
    })
}

/// The first byte picks a release. The rest damages the words that walks of its processes read.
pub(crate) fn linux() -> Target {
    let mut guests = RELEASES.map(|release| {
        let mut guest = Guest::linux(release).unwrap().0;
        let os = guest.detect(None).unwrap();
        let Guest {
            mut ram,
            vcpu,
            executable,
            ..
        } = guest;
        let ask = move |ram: &mut Ram| questions::about_processes(&*os, ram, &vcpu, &executable);
        let words = ram.words_read_by(&ask);
        (ram, words, ask)
    });
    let seeds = (0..).zip(&guests).flat_map(|(release, (_, words, _))| {
        small_edits(words).map(move |edit| [&[release], &edit[..]].concat())
    });
    Target::new(seeds.collect(), move |input| {
        let [release, edits @ ..] = input else { return };
        let (ram, words, ask) = &mut guests[usize::from(*release) % RELEASES.len()];
        ram.damage(words, edits);
        ask(ram);
        ram.mend();
    })
}

/// The input damages the words that finding the kernel and walking its lists read.
pub(crate) fn windows() -> Target {
    let (mut guest, profile) = Guest::windows().unwrap();
    let profile = Profile::from_bytes("nt.json", profile.as_bytes()).unwrap();
    let words = guest.ram.words_read_by(|ram| {
        let os = hbp_os::detect(ram, std::slice::from_ref(&guest.vcpu), Some(&profile)).unwrap();
        questions::about_processes(&*os, ram, &guest.vcpu, &guest.executable);
    });
    Target::new(small_edits(&words).collect(), move |input| {
        guest.ram.damage(&words, input);
        guest.examine((input.len() % 12 != 11).then_some(&profile));
        guest.ram.mend();
    })
}

/// Edits for [`Ram::damage`] that change nothing yet, spread over `words`.
fn small_edits(words: &[Gpa]) -> impl Iterator<Item = Vec<u8>> + use<> {
    let numbers = (0..words.len() as u16).step_by(words.len() / 8);
    numbers.map(|number| {
        [&number.to_le_bytes()[..], &[2], &[0; 9]]
            .concat()
            .repeat(4)
    })
}
