//! Recovery from a journal, on a model machine that has the sample's int3.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use hbp_core::Gpa;
use hbp_sim::Machine;

use crate::{Target, scratch, shown};

const SAMPLE: &[u8] = include_bytes!("../../crates/hbp-views/src/journal/version-1.journal");
const SAMPLE_BOOT: &[u8] = b"boot-a";

/// The input is the journal, in which the sample's boot stands for the machine's.
pub(crate) fn target() -> Target {
    let directory = scratch("journal");
    fs::set_permissions(&directory, Permissions::from_mode(0o700)).unwrap();
    Target::new(vec![SAMPLE.into()], move |input| {
        let machine = Machine::builder().overlap(false).build().unwrap();
        let code = [0x90, hbp_views::INT3, 0x48, 0x89, 0xe5];
        machine.write_physical(Gpa(0x8000), &code).unwrap();
        let mut guest = machine.connect();
        let boot = guest.info().boot.clone();
        let mut text = input.to_vec();
        if let Some(at) = text
            .windows(SAMPLE_BOOT.len())
            .position(|it| it == SAMPLE_BOOT)
        {
            text.splice(at..at + SAMPLE_BOOT.len(), boot.bytes());
        }
        let name = boot.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        let path = directory.join(name + ".journal");
        fs::write(&path, text).unwrap();
        let recovery = shown(hbp_views::recover(&mut *guest, &directory));
        if input == SAMPLE {
            assert_eq!(recovery.as_ref().unwrap().restored, 1);
        }
        assert!(
            recovery.is_none() || !path.exists(),
            "a recovery left its journal"
        );
        let _ = fs::remove_file(path);
    })
}
