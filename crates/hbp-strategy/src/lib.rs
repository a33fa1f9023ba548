//! hbp's breakpoint strategies and hiding modes.
