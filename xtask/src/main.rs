//! Builds and runs the lab.

fn main() {}
