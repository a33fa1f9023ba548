//! Several owners on one page.

use std::sync::Arc;

use hbp_core::{ErrorKind, Gva, Result, Rights};
use hbp_strategy::strategy::{self, Trap};

use crate::testing::arena::CODE;
use crate::testing::trial::{Pair, Probe, Trial, expect};
use crate::{Watch, hiding};

const TWO_SITES: &str = "* 8d 47 01 * c3 ; lea eax, [rdi + 1]; ret";

pub(super) fn owners_come_and_go_in_any_order(trial: &mut Trial<'_>) -> Result<()> {
    let (sites, watched) = (trial.arena.put(CODE, TWO_SITES), CODE + 0x800);
    let store = trial.arena.helper(
        "48 89 37                  ; mov [rdi], rsi
         48 8b 3f                  ; mov rdi, [rdi]
         ff e2                     ; jmp rdx",
    );
    let places = [sites[0], sites[1], store, store + 3];
    let mut probes: [Option<Probe>; 4] = Default::default();
    // Each number adds that owner, or removes it.
    let changes = [0, 2, 1, 3, 0, 2, 1, 0, 3, 2, 0, 1, 3, 1, 2, 3];
    for (round, owner) in (0..).zip(changes) {
        if probes[owner].take().is_none() {
            probes[owner] = Some(match owner {
                2 => trial.watch(watched, Watch::writes().length(8))?,
                3 => trial.watch(watched, Watch::new(Rights::READ).length(8))?,
                _ => trial.arm(&[sites[owner]])?,
            });
        }
        trial.call(store, &[watched.0, round, CODE.0])?;
        for (probe, place) in probes.iter_mut().zip(places) {
            let seen = probe.as_mut().map_or(Ok(()), |probe| probe.saw(&[place]));
            seen.map_err(|error| error.context(format_args!("after change {round}")))?;
        }
    }
    Ok(())
}

pub(super) fn strategies_mix_or_are_refused(trial: &mut Trial<'_>) -> Result<()> {
    let sites = trial.arena.put(CODE, TWO_SITES);
    let mut ours = trial.arm(&sites[..1])?;
    for other in strategy::all() {
        let name = other.name().to_owned();
        // One that this guest refuses by itself is no mix.
        let other = Pair::new(trial.stage, other, Arc::new(hiding::Auto)).ok();
        let mixed = mix(trial, other, &sites).and_then(|()| ours.saw(&sites[..1]));
        mixed.map_err(|error| error.context(format_args!("beside `{name}`")))?;
    }
    Ok(())
}

/// Puts `other` on our site and on the next instruction, and calls them.
fn mix(trial: &mut Trial<'_>, other: Option<Pair>, sites: &[Gva]) -> Result<()> {
    let both = trial.pair().zip(other);
    let clash = both.as_ref().is_some_and(|(ours, other)| {
        matches!(
            (ours.0.trap, other.0.trap),
            (Trap::InPlace, Trap::Shadow) | (Trap::Shadow, Trap::InPlace)
        )
    });
    let builder = both.map(|(_, other)| other.breakpoint(trial.stage, sites));
    let (mut theirs, refused) = match trial.probe(builder, |_| Ok(())) {
        Err(error) if error.kind() == ErrorKind::Unsupported => (Probe::default(), true),
        armed => (armed?, false),
    };
    expect("whether the mix is refused", refused, clash)?;
    trial.call(CODE, &[41])?;
    theirs.saw(sites)
}
