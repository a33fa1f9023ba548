use hbp::{Builder, Captures, Gva, VcpuId};
use hbp_sim::linux::{Library, Linux, Thread};
use hbp_sim::{Call, Page};

use super::{boot, call_user, next, taken};
use crate::DOUBLE;

/// Returns its argument: `xor eax, eax; test edi, edi; jz 1f; dec edi; call self; inc eax; 1: ret`
const RECURSE: &[u8] = &[
    0x31, 0xc0, 0x85, 0xff, 0x74, 9, 0xff, 0xcf, 0xe8, 0xf3, 0xff, 0xff, 0xff, 0xff, 0xc0, 0xc3,
];
/// Waits until the word at RDI is not zero, and returns it. The loop leaves out the entry.
const WAIT: &[u8] = &[0x90, 0x48, 0x8b, 0x07, 0x48, 0x85, 0xc0, 0x74, 0xf8, 0xc3];
/// Fills the jump buffer at RDI so that it leads to the `ret`, then `call rsi; ret`.
const TRY: &[u8] = &[
    0x48, 0x89, 0x67, 0x30, 0x48, 0x8d, 0x05, 6, 0, 0, 0, 0x48, 0x89, 0x47, 0x38, 0xff, 0xd6, 0xc3,
];
/// `call rdx; ret`
const RELAY: &[u8] = &[0xff, 0xd2, 0xc3];
/// `jmp rdx`
const TAIL: &[u8] = &[0xff, 0xe2];
/// `mov rsp, [rdi + 0x30]; jmp [rdi + 0x38]`
const LONGJMP: &[u8] = &[0x48, 0x8b, 0x67, 0x30, 0xff, 0x67, 0x38];
/// The same under no known name, with a handler that uses the stack: `push rdi; pop rdi`.
const THROW: &[u8] = &[0x48, 0x8b, 0x67, 0x30, 0x57, 0x5f, 0xff, 0x67, 0x38];
const DATA: Gva = Gva(0x1000_0000);

/// Each hit's call number, and whether it is a return.
async fn calls(builder: Builder) -> Captures<(u64, bool)> {
    let capture = builder
        .returns()
        .capture(|hit| Ok((hit.call().unwrap(), hit.is_return())));
    capture.await.unwrap()
}

/// Gives the process a C library and a page of data. Returns where each function is.
fn furnish(linux: &Linux, thread: &Thread) -> impl Fn(&str) -> Gva + use<> {
    let functions = [
        ("double", &DOUBLE[..]),
        ("wait", WAIT),
        ("try", TRY),
        ("relay", RELAY),
        ("tail", TAIL),
        ("longjmp", LONGJMP),
        ("throw", THROW),
    ];
    let library = Library::new("libc.so.6", &functions);
    let (base, space) = (thread.map(&library).unwrap(), thread.space().unwrap());
    linux
        .machine()
        .load(space, DATA, &[0; 64], Page::DATA)
        .unwrap();
    move |function| base + library.offset(function).unwrap()
}

#[tokio::test]
async fn recursive_calls_return_in_reverse_with_their_own_arguments() {
    let (linux, guest) = boot(Linux::builder().function("recurse", RECURSE)).await;
    let returns = guest.breakpoint("recurse").returns().capture_some(|hit| {
        Ok((hit.return_value()).map(|value| (hit.call().unwrap(), hit.arg(0), value)))
    });
    let mut returns = returns.await.unwrap();
    assert_eq!(linux.init().call("recurse", [2]), Ok(2));
    assert_eq!(taken(&mut returns), [(3, 0, 0), (2, 1, 1), (1, 2, 2)]);
}

#[tokio::test]
async fn a_blocked_call_waits_while_other_threads_return_to_the_same_place() {
    let (linux, guest) = boot(Linux::builder().function("wait", WAIT)).await;
    let (ours, other) = (linux.spawn("ours").unwrap(), linux.init().on(VcpuId(1)));
    let sibling = ours.spawn_thread().unwrap().on(VcpuId(1));
    let [closed, open] = [0, 1].map(|flag| linux.machine().add(&[flag]).unwrap());
    let mut calls = calls(guest.breakpoint("wait").pid(ours.pid())).await;

    let wait = Call::new(linux.symbol("wait").unwrap()).limit(u64::MAX);
    let blocked = ours.start(wait.args([closed.0])).unwrap();
    assert_eq!(next(&mut calls).await, Some((1, false)));
    for thread in [&other, &sibling] {
        (0..20).for_each(|_| _ = thread.call("close_fd", []).unwrap());
        assert_eq!(thread.call("wait", [open.0]), Ok(1));
    }
    other.run(Call::store(closed, 7)).unwrap();
    assert_eq!(blocked.wait(), Ok(7));
    assert_eq!(taken(&mut calls), [(2, false), (2, true), (1, true)]);
}

#[tokio::test]
async fn an_unwound_call_does_not_return_though_control_comes_to_the_next_instruction() {
    let (linux, guest) = boot(Linux::builder()).await;
    let ours = linux.spawn("ours").unwrap();
    let mut calls = calls(guest.breakpoint("libc!relay").pid(ours.pid())).await;
    let at = furnish(&linux, &ours);
    for callee in ["longjmp", "throw", "double"] {
        call_user(&ours, at("try"), [DATA.0, at("relay").0, at(callee).0]);
    }
    assert_eq!(
        taken(&mut calls),
        [(1, false), (2, false), (3, false), (3, true)]
    );
}

#[tokio::test]
async fn a_failed_call_while_arming_never_loses_the_hook_on_longjmp() {
    let mut refusals = 0;
    for failing in 0.. {
        let (linux, guest) = boot(Linux::builder()).await;
        let ours = linux.spawn("ours").unwrap();
        let at = furnish(&linux, &ours);
        linux.machine().fail_call(failing);
        let builder = guest.breakpoint("libc!relay").pid(ours.pid()).returns();
        let Ok(mut returns) = builder.capture(|hit| Ok(hit.is_return())).await else {
            refusals += 1;
            continue;
        };
        call_user(&ours, at("try"), [DATA.0, at("relay").0, at("longjmp").0]);
        let seen = taken(&mut returns);
        // The failure came after the arming, and has ended the attachment.
        if guest.detach().await.is_err() {
            break;
        }
        assert_eq!(seen, [false], "call {failing}");
    }
    assert!(refusals > 100, "{refusals}");
}

#[tokio::test]
async fn longjmp_itself_never_returns() {
    let (linux, guest) = boot(Linux::builder()).await;
    let ours = linux.spawn("ours").unwrap();
    let at = furnish(&linux, &ours);
    let mut calls = calls(guest.breakpoint("libc!longjmp").pid(ours.pid())).await;
    call_user(&ours, at("try"), [DATA.0, at("longjmp").0]);
    assert_eq!(taken(&mut calls), [(1, false)]);
}

#[tokio::test]
async fn a_tail_call_returns_together_with_its_caller() {
    let (linux, guest) = boot(Linux::builder()).await;
    let ours = linux.spawn("ours").unwrap();
    let at = furnish(&linux, &ours);
    let both = guest.breakpoint("libc!tail").and("libc!double");
    let mut calls = calls(both.pid(ours.pid())).await;
    assert_eq!(call_user(&ours, at("tail"), [4, 0, at("double").0]), 8);
    assert_eq!(
        taken(&mut calls),
        [(1, false), (2, false), (2, true), (1, true)]
    );
}

#[tokio::test]
async fn a_followed_child_returns_from_the_call_that_forked_it() {
    let (linux, guest) = boot(Linux::builder()).await;
    let ours = linux.spawn("ours").unwrap();
    let at = furnish(&linux, &ours);
    let mut calls = calls(guest.breakpoint("libc!wait").pid(ours.pid()).follow()).await;
    let wait = Call::new(at("wait")).args([DATA.0]).user().limit(u64::MAX);
    let blocked = ours.start(wait).unwrap();
    assert_eq!(next(&mut calls).await, Some((1, false)));

    let in_kernel = ours.on(VcpuId(1));
    let child = in_kernel.fork().unwrap().on(VcpuId(0));
    in_kernel.run(Call::store(DATA, 1)).unwrap();
    blocked.wait().unwrap();
    assert_eq!(taken(&mut calls), [(1, true)]);
    // Any call on this vCPU comes back as the forked one would, but only the first may count.
    for n in [1, 2] {
        call_user(&child, at("double"), [n]);
    }
    assert_eq!(taken(&mut calls), [(1, true)]);
}

#[tokio::test]
async fn a_return_site_that_only_other_calls_use_is_released() {
    let (linux, guest) = boot(Linux::builder()).await;
    let mut calls = calls(guest.breakpoint("vfs_read")).await;
    for round in 1..3 {
        linux.init().call("vfs_read", []).unwrap();
        assert_eq!(taken(&mut calls), [(round, false), (round, true)]);
        let before = guest.stats().await.breakpoints;
        (0..100).for_each(|_| _ = linux.init().call("close_fd", []).unwrap());
        assert_eq!(guest.stats().await.breakpoints - before, 16);
    }
}
