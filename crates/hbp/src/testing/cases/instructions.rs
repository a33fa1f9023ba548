//! Every kind of instruction at a site.

use hbp_core::{Gva, Result};

use crate::testing::arena::{AFTER, CODE};
use crate::testing::trial::Trial;

/// Arms all the routines at once, and calls each `rounds` times.
pub(super) fn try_all(
    trial: &mut Trial<'_>,
    routines: impl IntoIterator<Item = (Gva, &'static str)>,
    rounds: usize,
) -> Result<()> {
    let put = |(at, listing)| (at, trial.arena.put(at, listing));
    let routines: Vec<_> = routines.into_iter().map(put).collect();
    let sites = routines.iter().flat_map(|(_, sites)| sites).copied();
    let mut probe = trial.arm(&sites.collect::<Vec<_>>())?;
    for (at, sites) in routines.iter().cycle().take(rounds * routines.len()) {
        let called = trial.call(*at, &[]).and_then(|()| probe.saw(sites));
        called.map_err(|error| error.context(format_args!("the routine at {at}")))?;
    }
    Ok(())
}

/// Gives routines their places on the trapped page.
pub(super) fn in_a_row(listings: &[&'static str]) -> impl Iterator<Item = (Gva, &'static str)> {
    (1..)
        .map(|n| CODE + 0x100 * n)
        .zip(listings.iter().copied())
}

pub(super) fn ordinary_ones_run_as_before(trial: &mut Trial<'_>) -> Result<()> {
    let routines = [
        "* f3 0f 1e fa                ; endbr64
         * 0f 1f 44 00 00             ; nop
         * 55                         ; push rbp
         * 48 89 e5                   ; mov rbp, rsp
         * 48 83 ec 10                ; sub rsp, 16
           48 89 e8 48 29 e0          ; mov rax, rbp; sub rax, rsp
         * c9                         ; leave
         * c3                         ; ret",
        "  b8 ff ff ff 7f             ; mov eax, 0x7fffffff
         * 83 c0 01                   ; add eax, 1
         * 9c 58 c3                   ; pushfq; pop rax; ret",
        "* e8 01 00 00 00 c3          ; call there; ret
           31 c0                      ; there: xor eax, eax
         * 74 02 0f 0b                ; jz over; ud2
           b9 02 00 00 00             ; over: mov ecx, 2
         * * e2 fe c3                 ; again: loop again; ret",
        "  b8 05 00 00 00             ; mov eax, 5
         * 48 01 04 25 CELL           ; add [CELL], rax
         * f0 48 0f c1 04 25 CELL     ; lock xadd [CELL], rax
         * 48 89 04 25 BUFFER         ; mov [BUFFER], rax
         * 48 8b 04 25 CELL c3        ; mov rax, [CELL]; ret",
        // No hypervisor's emulator is trusted with these.
        "* f3 0f 6f 04 25 START       ; movdqu xmm0, [START]
         * f3 0f 7f 04 25 BUFFER      ; movdqu [BUFFER], xmm0
           b8 64 00 00 00 31 d2       ; mov eax, 100; xor edx, edx
           b9 07 00 00 00             ; mov ecx, 7
         * f7 f1                      ; div ecx
         * fa * fb * c3               ; cli; sti; ret",
    ];
    try_all(trial, in_a_row(&routines), 1)
}

pub(super) fn one_that_faults_repeats_or_halts_is_one_hit(trial: &mut Trial<'_>) -> Result<()> {
    let routines = [
        "  b8 EVICT ff d0             ; call EVICT
         * 48 8b 04 25 LAZY c3        ; mov rax, [LAZY]; ret",
        "  be START bf BUFFER         ; mov esi, START; mov edi, BUFFER
           b9 03 00 00 00             ; mov ecx, 3
         * f3 a4                      ; rep movsb
         * f3 a4                      ; rep movsb: no round at all
           48 89 f8 c3                ; mov rax, rdi; ret",
        "  b8 EVICT ff d0             ; call EVICT
           bf LAZY 48 83 ef 02        ; mov edi, LAZY - 2
           b9 04 00 00 00             ; mov ecx, 4
         * f3 aa c3                   ; rep stosb: the third round faults; ret",
        // A step runs on past these two. Only an emulator can stop straight after them.
        if trial.stage.guest.info().capabilities.emulate_access {
            "* f4 * 31 c0             ; hlt; xor eax, eax
             * 0f a2 * 31 c0 c3       ; cpuid; xor eax, eax; ret"
        } else {
            "* f4 31 c0               ; hlt; xor eax, eax
             * 0f a2 31 c0 * c3       ; cpuid; xor eax, eax; ret"
        },
    ];
    try_all(trial, in_a_row(&routines), 2)?;
    trial.handled(4)
}

pub(super) fn the_guests_own_traps_reach_it(trial: &mut Trial<'_>) -> Result<()> {
    let routines = [
        "* b8 OWN_INT3 ff d0          ; call OWN_INT3, on another page
           cc cd 03 c3                ; int3; int 3; ret",
        "  31 c0 * cc * cd 03 * c3    ; xor eax, eax; int3; int 3; ret",
        // An interrupt that Xen injects after a step would displace the pending trap.
        "  fa 9c 9c                   ; cli; pushfq; pushfq
           80 4c 24 01 01 9d          ; or byte [rsp + 1], 1; popfq: sets TF
         * 90 * 31 c0                 ; nop; xor eax, eax
           9d fb c3                   ; popfq: clears TF; sti; ret",
    ];
    try_all(trial, in_a_row(&routines), 1)?;
    trial.handled(8)
}

pub(super) fn one_may_cross_pages(trial: &mut Trial<'_>) -> Result<()> {
    let routines = [
        (CODE - 2, "  b8 01 02 03 04 * c3 ; mov eax, 0x04030201; ret"),
        (
            AFTER - 2,
            "* b8 05 06 07 08 * c3 ; mov eax, 0x08070605; ret",
        ),
    ];
    try_all(trial, routines, 1)
}
