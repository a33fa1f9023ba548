//! Kernel descriptions from files.

/// A kernel's symbols and types, from a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile;
