use super::*;

fn fixture(name: &str) -> Profile {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files/data");
    Profile::open(directory.join(name)).unwrap()
}

#[test]
fn a_linkers_pdb_gives_symbols_offsets_and_bit_fields() {
    let profile = fixture("kernel.pdb.xz");
    let expected = [
        ("PsGetProcessId", 0x1000, b'T'),
        ("PspExitThread", 0x1010, b'T'),
        ("PsActiveProcessHead", 0x3000, b'D'),
        ("NtBuildNumber", 0x3010, b'D'),
    ];
    assert_eq!(profile.symbols().collect::<Vec<_>>(), expected);
    assert_eq!(profile.structure_size("_EPROCESS"), Some(74864));
    for (field, offset) in [
        ("UniqueProcessId", 1088),
        ("Bits", 1112),
        ("ImageFileName", 74844),
    ] {
        assert_eq!(profile.field("_EPROCESS", field), Some(offset));
    }
    assert_eq!(profile.bits("_MMVAD_FLAGS", "VadType"), Bits::new(4, 3));
    assert_eq!(
        profile.bits("_MMVAD_FLAGS", "PrivateMemory"),
        Bits::new(20, 1)
    );
}

#[test]
fn an_image_and_its_pdb_have_one_identity() {
    let packed = include_bytes!("../../tests/files/data/kernel.dll.gz");
    let bytes = input::unpack(packed).unwrap();
    let image = crate::pe::Image::parse(&bytes).unwrap();
    let named = image
        .pdb(&mut crate::pe::file::reader(&image, &bytes))
        .unwrap();
    let id = fixture("kernel.pdb.xz").pdb_id().unwrap();
    assert_eq!(named, Some(("kernel.pdb".to_owned(), id)));
}

#[test]
fn fields_are_found_in_anonymous_members_even_if_those_form_a_loop() {
    let profile = fixture("linux.json");
    assert_eq!(profile.field("mm_struct", "pgd"), Some(64 + 72));
    let error = profile.field_offset("mm_struct", "pgt").unwrap_err();
    assert_eq!(error.advice(), Some("did you mean pgd?"));
}

#[test]
fn isf_and_system_map_agree_on_a_function() {
    for name in ["linux.json", "System.map"] {
        let profile = fixture(name);
        let has = |wanted| profile.symbols().any(|symbol| symbol == wanted);
        assert!(has(("vfs_read", 0xffff_ffff_8100_1000, b'T')), "{name}");
        assert!(has(("linux_banner", 0xffff_ffff_8200_0000, b'D')), "{name}");
    }
}
