//! Shared libraries for the model's processes, as real ELF files.

use std::fmt;
use std::hash::BuildHasher;

use hbp_core::PAGE_SIZE;
use rustc_hash::FxBuildHasher;

use crate::bytes::{append, quads, words};

/// The file header and three program headers.
const HEADERS_SIZE: usize = 64 + 3 * 56;
const SYMBOL_SIZE: u64 = 24;
/// A global function, defined in the first section.
const FUNCTION: u32 = 0x0001_0012;

/// A shared library: an ELF file with a build id and dynamic symbols. Its code starts on its second page.
///
/// ```
/// use hbp_sim::Call;
/// use hbp_sim::linux::{Library, Linux};
///
/// let libc = Library::new("libc.so.6", &[("getuid", &[0xb8, 7, 0, 0, 0, 0xc3])]); // mov eax, 7; ret
/// let cat = Linux::boot().spawn("cat")?;
/// let getuid = cat.map(&libc)? + libc.offset("getuid").unwrap();
/// assert_eq!(cat.run(Call::new(getuid).user())?, 7);
/// # Ok::<(), hbp_core::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Library {
    name: String,
    bytes: Vec<u8>,
    offsets: Vec<(String, u64)>,
}

impl Library {
    /// A file called `name` that exports these functions, each a name and its machine code.
    pub fn new(name: &str, functions: &[(&str, &[u8])]) -> Self {
        let mut bytes = vec![0; PAGE_SIZE];
        let (mut symbols, mut names, mut offsets) =
            (vec![0; SYMBOL_SIZE as usize], vec![0], Vec::new());
        for &(function, code) in functions {
            let (offset, label) = (append(&mut bytes, 16, code), names.len() as u32);
            names.extend(function.bytes().chain([0]));
            symbols.extend([words([label, FUNCTION]), quads([offset, code.len() as u64])].concat());
            offsets.push((function.into(), offset));
        }
        let note = [
            words([4, 8, 3]),
            b"GNU\0".into(),
            quads([FxBuildHasher.hash_one(functions)]),
        ]
        .concat();
        bytes[HEADERS_SIZE..][..note.len()].copy_from_slice(&note);
        // One bucket, whose chain leads from the last symbol to the first.
        let count = functions.len() as u32;
        let hash = words([1, count + 1, count, 0].into_iter().chain(0..count));

        let note = (HEADERS_SIZE as u64, note.len() as u64);
        append(&mut bytes, PAGE_SIZE, &[]);
        let mut add = |part: &[u8]| (append(&mut bytes, 8, part), part.len() as u64);
        let (symbols, names, hash) = (add(&symbols), add(&names), add(&hash));
        // DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ and DT_NULL.
        let dynamic = add(&quads([
            4, hash.0, 5, names.0, 6, symbols.0, 10, names.1, 0, 0,
        ]));
        // SHT_DYNSYM, SHT_STRTAB and SHT_NOTE.
        let sections = [
            vec![0; 64],
            section(11, symbols, 2, SYMBOL_SIZE),
            section(3, names, 0, 0),
            section(7, note, 0, 0),
        ];
        let (sections, _) = add(&sections.concat());

        // A 64-bit shared object for x86-64, then its PT_LOAD, PT_DYNAMIC and PT_NOTE.
        let headers = [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x3e\0\x01\0\0\0".into(),
            quads([0, 64, sections]),
            [0, 0, 64, 56, 3, 64, 4, 2]
                .into_iter()
                .flat_map(u16::to_le_bytes)
                .collect(),
            segment(1, (0, sections), PAGE_SIZE as u64),
            segment(2, dynamic, 8),
            segment(4, note, 4),
        ];
        bytes[..HEADERS_SIZE].copy_from_slice(&headers.concat());
        Self {
            name: name.into(),
            bytes,
            offsets,
        }
    }

    /// The file's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file's contents.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How far a function lies from the start of the file, and so from where it is mapped.
    pub fn offset(&self, function: &str) -> Option<u64> {
        let found = self.offsets.iter().find(|(name, _)| name == function);
        found.map(|&(_, offset)| offset)
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Library").field(&self.name).finish()
    }
}

/// A readable and executable program header.
fn segment(kind: u32, (at, size): (u64, u64), alignment: u64) -> Vec<u8> {
    [words([kind, 5]), quads([at, at, at, size, size, alignment])].concat()
}

/// A nameless section header.
fn section(kind: u32, (at, size): (u64, u64), link: u32, entry_size: u64) -> Vec<u8> {
    [
        words([0, kind]),
        quads([2, at, at, size]),
        words([link, 0]),
        quads([4, entry_size]),
    ]
    .concat()
}
