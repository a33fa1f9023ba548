//! hbp's transport for Xen.
