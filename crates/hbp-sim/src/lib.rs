//! A model machine on which hbp sensors run with no hypervisor.
