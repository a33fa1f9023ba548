//! The transport and the doctor on real Xen.

#![cfg(all(target_arch = "x86_64", target_os = "linux"))]

mod support;
mod tiny;

mod both_releases {
    mod doctor;
    mod ends;
    mod events;
    mod memory;
    mod recovery;
}
mod misconfigured;
mod smp;
