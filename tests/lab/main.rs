//! The public API, on real Xen.

mod conformance;
mod fast_path;
mod processes;
mod safety;
