//! Linux on real Xen, held against what the guest says of itself.

mod both_releases {
    mod hooks;
    mod libraries;
    mod processes;
    mod symbols;
}
mod monitor;
