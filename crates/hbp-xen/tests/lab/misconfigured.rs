//! Xen booted with `altp2m=0`.

use hbp_core::Transport;

use crate::support::*;
use crate::tiny::{self, SITE};

#[test]
#[ignore = "needs the lab"]
fn a_host_without_altp2m_gets_its_command_line_and_works_in_place() {
    let (_guest, mut xen) = tiny::boot(tiny::builder().unset("altp2m"));
    assert!(
        finding("host altp2m")
            .cure
            .unwrap()
            .contains("add `altp2m=1`")
    );
    assert!(!xen.info().capabilities.views);
    start(&mut xen);
    plant(&mut xen);
    tiny::order(&mut xen, SITE, 2);
    assert_eq!(serve(&mut xen, 2, |_, _| emulate_site()), (2, 10));
}
