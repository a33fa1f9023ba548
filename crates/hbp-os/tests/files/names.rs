//! Files whose symbols all point at one long name.

use hbp_core::ErrorKind;
use hbp_os::Executable;
use hbp_sim::linux::Library;
use hbp_sim::windows::Image;

const NAME: [u8; 1000] = [b'x'; 1000];

fn put(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 4].copy_from_slice(&(value as u32).to_le_bytes());
}

fn elf(count: usize) -> Vec<u8> {
    let mut file = Library::new("a.so", &[("open", &[0xc3])]).bytes().to_vec();
    file.resize(file.len().next_multiple_of(8), 0);
    let (headers, mut sections, mut symbol) = (file.len(), [0; 3 * 64], [0; 24]);
    let (symbols, names) = (headers + 3 * 64, headers + 3 * 64 + 24 * count);
    // e_shoff, e_shentsize, e_shnum and e_shstrndx.
    put(&mut file, 40, headers);
    file[58..64].copy_from_slice(&[64, 0, 3, 0, 2, 0]);
    // The type, offset and size of a symbol table and of a string table, and the link between them.
    for (at, value) in [
        (68, 2),
        (88, symbols),
        (96, 24 * count),
        (104, 2),
        (132, 3),
        (152, names),
        (160, NAME.len() + 1),
    ] {
        put(&mut sections, at, value);
    }
    // A global function in section 1.
    (symbol[4], symbol[6]) = (0x12, 1);
    [&file[..], &sections, &symbol.repeat(count), &NAME, &[0]].concat()
}

fn pe(count: usize) -> Vec<u8> {
    let mut file = Image::new("a.dll", &[("open", &[0xc3])]).to_bytes();
    let (header, end) = (usize::from(file[0x3c]), file.len());
    // PointerToSymbolTable and NumberOfSymbols.
    put(&mut file, header + 12, end);
    put(&mut file, header + 16, count);
    // An external function in section 1, with the first name of the string table.
    let symbol = [0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0x20, 0, 2, 0];
    let size = (4 + NAME.len() as u32 + 1).to_le_bytes();
    [&file[..], &symbol.repeat(count), &size, &NAME, &[0]].concat()
}

#[test]
fn names_may_overlap_but_not_outgrow_the_file() {
    for file in [elf, pe] {
        let few = Executable::from_bytes("a", file(3)).unwrap();
        few.check(str::from_utf8(&NAME).unwrap()).unwrap();
        let error = Executable::from_bytes("a", file(1000)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.cause().contains("four times"), "{error}");
    }
}
