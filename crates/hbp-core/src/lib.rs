//! The vocabulary of hbp.
