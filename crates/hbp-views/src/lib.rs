//! The ledger of every change that hbp makes to a guest.
