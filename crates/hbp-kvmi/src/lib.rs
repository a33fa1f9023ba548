//! hbp's transport for KVM-VMI.
