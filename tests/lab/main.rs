//! The public API, on real Xen.

mod fast_path;
