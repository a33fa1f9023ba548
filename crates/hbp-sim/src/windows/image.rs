//! Writes PE images. The file and the mapped image are the same bytes.

use hbp_core::PAGE_SIZE;

use crate::bytes::{append, words};

/// Each section's name and flags, as in ntoskrnl.exe.
const SECTIONS: [(&str, u32); 5] = [
    (".text", 0x6800_0020),
    ("PAGE", 0x6000_0020),
    ("KVASCODE", 0x6800_0020),
    ("INIT", 0x6200_0020),
    (".data", 0xc800_0040),
];
const TABLES: (&str, u32) = (".rdata", 0x4800_0040);
const FILE_HEADER: usize = 0x44;
const OPTIONAL_HEADER: usize = FILE_HEADER + 20;
const DIRECTORIES: usize = OPTIONAL_HEADER + 112;
const SECTION_HEADERS: usize = DIRECTORIES + 16 * 8;
const ALIGNMENT: usize = 16;
const INT3: u8 = 0xcc;
const TIME_STAMP: u32 = 1;

/// The GUID of every image's PDB, in the order in which it is written and as it is stored.
pub(super) const GUID: &str = "0123456789ABCDEF0011223344556677";
const STORED_GUID: &[u8; 16] = b"\x67\x45\x23\x01\xab\x89\xef\xcd\x00\x11\x22\x33\x44\x55\x66\x77";

/// Indexes [`SECTIONS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Section {
    Text,
    Pageable,
    Entry,
    Init,
    Data,
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub(super) name: String,
    pub(super) section: Section,
    pub(super) bytes: Vec<u8>,
    pub(super) exported: bool,
    pub(super) is_function: bool,
}

/// A program, library or driver: a PE file with exports.
///
/// ```
/// use hbp_sim::windows::{Image, Windows};
///
/// let plugin = Image::new("plugin.dll", &[("Seven", &[0xb8, 7, 0, 0, 0, 0xc3])]); // mov eax, 7; ret
/// let app = Windows::boot().spawn("app.exe")?;
/// let seven = app.map(&plugin)? + plugin.offset("Seven").unwrap();
/// assert_eq!(app.call_at(seven, [])?, 7);
/// # Ok::<(), hbp_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Image {
    pub(super) name: String,
    pub(super) items: Vec<Item>,
    forwards: Vec<(String, String)>,
}

/// An image laid out.
pub(super) struct Linked {
    pub(super) bytes: Vec<u8>,
    pub(super) symbols: Vec<(String, u64)>,
    /// Where the data and tables begin. The code lies between the header's page and this.
    pub(super) code_end: usize,
}

impl Image {
    /// A file called `name` that exports these functions, each a name and its machine code.
    pub fn new(name: &str, functions: &[(&str, &[u8])]) -> Self {
        let empty = Self {
            name: name.to_owned(),
            items: Vec::new(),
            forwards: Vec::new(),
        };
        (functions.iter()).fold(empty, |image, (name, code)| image.function(name, code))
    }

    pub(super) fn function(mut self, name: &str, code: &[u8]) -> Self {
        self.items.push(Item {
            name: name.to_owned(),
            section: Section::Text,
            bytes: code.to_vec(),
            exported: true,
            is_function: true,
        });
        self
    }

    /// Exports a name that stands for another module's, written `MODULE.name`.
    #[doc(hidden)]
    pub fn forward(mut self, name: &str, to: &str) -> Self {
        self.forwards.push((name.to_owned(), to.to_owned()));
        self
    }

    /// The file's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file's contents.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.link().bytes
    }

    /// How far a function lies from the start of the file, and so from where it is mapped.
    pub fn offset(&self, function: &str) -> Option<u64> {
        let mut symbols = self.link().symbols.into_iter();
        symbols.find_map(|(name, offset)| (name == function).then_some(offset))
    }

    pub(super) fn link(&self) -> Linked {
        let mut out = Writer(vec![0; PAGE_SIZE]);
        let (mut placed, mut sections, mut code_end) = (Vec::new(), Vec::new(), 0);
        for (index, kind) in SECTIONS.into_iter().enumerate() {
            let start = out.0.len();
            for item in self.items.iter().filter(|i| i.section as usize == index) {
                placed.push((item, out.append(&item.bytes)));
                out.0.resize(out.0.len().next_multiple_of(ALIGNMENT), INT3);
            }
            sections.extend(out.end_section(kind, start));
            if index == Section::Data as usize {
                code_end = start;
            }
        }
        let start = out.0.len();
        let directories = [
            (0, self.write_exports(&mut out, &placed)),
            (3, write_exceptions(&mut out, &placed)),
            (6, write_debug(&mut out)),
        ];
        sections.extend(out.end_section(TABLES, start));
        for (index, range) in directories {
            out.set(DIRECTORIES + index * 8, &words(range));
        }
        self.write_headers(&mut out, &sections);
        let symbols = placed
            .iter()
            .map(|(item, at)| (item.name.clone(), (*at).into()));
        Linked {
            bytes: out.0,
            symbols: symbols.collect(),
            code_end,
        }
    }

    fn write_exports(&self, out: &mut Writer, placed: &[(&Item, u32)]) -> [u32; 2] {
        let start = out.append(&[0; 40]);
        let exported = placed.iter().filter(|(item, _)| item.exported);
        let mut exports: Vec<_> = exported.map(|(item, at)| (&item.name, *at)).collect();
        exports.extend(self.forwards.iter().map(|(name, to)| (name, out.text(to))));
        exports.sort();
        let own_name = out.text(&self.name);
        let (names, addresses): (Vec<_>, Vec<_>) = exports
            .iter()
            .map(|(name, at)| (out.text(name), *at))
            .unzip();
        let count = exports.len() as u32;
        let ordinals: Vec<_> = (0..count as u16).flat_map(u16::to_le_bytes).collect();
        let [addresses, names, ordinals] =
            [words(addresses), words(names), ordinals].map(|table| out.append(&table));
        let directory = [
            0, 0, 0, own_name, 1, count, count, addresses, names, ordinals,
        ];
        out.set(start as usize, &words(directory));
        [start, out.0.len() as u32 - start]
    }

    fn write_headers(&self, out: &mut Writer, sections: &[Vec<u8>]) {
        const MACHINE_X86_64: u32 = 0x8664;
        const EXECUTABLE_64: u32 = 0x22;
        const PE32_PLUS: u32 = 0x20b;
        let (page, size) = (PAGE_SIZE as u32, out.0.len() as u32);
        out.set(0, b"MZ");
        out.set(0x3c, b"\x40\0\0\0PE\0\0");
        let machine = MACHINE_X86_64 | (sections.len() as u32) << 16;
        let optional = (SECTION_HEADERS - OPTIONAL_HEADER) as u32 | EXECUTABLE_64 << 16;
        out.set(
            FILE_HEADER,
            &words([machine, TIME_STAMP, 0, 0, optional, PE32_PLUS]),
        );
        out.set(
            OPTIONAL_HEADER + 32,
            &words([page, page, 0, 0, 0, 0, size, page]),
        );
        out.set(DIRECTORIES - 4, &words([16]));
        out.set(SECTION_HEADERS, &sections.concat());
    }
}

fn write_exceptions(out: &mut Writer, placed: &[(&Item, u32)]) -> [u32; 2] {
    let functions = placed.iter().filter(|(item, _)| item.is_function);
    let entry = |(item, at): &(&Item, u32)| words([*at, at + item.bytes.len() as u32, 0]);
    let table: Vec<_> = functions.flat_map(entry).collect();
    [out.append(&table), table.len() as u32]
}

fn write_debug(out: &mut Writer) -> [u32; 2] {
    const CODEVIEW: u32 = 2;
    let record = [&b"RSDS"[..], STORED_GUID, &words([1]), b"ntkrnlmp.pdb\0"].concat();
    let at = out.append(&record);
    let entry = words([0, 0, 0, CODEVIEW, record.len() as u32, at, at]);
    [out.append(&entry), entry.len() as u32]
}

struct Writer(Vec<u8>);

impl Writer {
    fn append(&mut self, bytes: &[u8]) -> u32 {
        append(&mut self.0, 4, bytes) as u32
    }

    fn text(&mut self, text: &str) -> u32 {
        self.append(&[text.as_bytes(), b"\0"].concat())
    }

    fn set(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
    }

    /// Pads a section to whole pages and returns its header, unless it is empty.
    fn end_section(&mut self, (name, flags): (&str, u32), start: usize) -> Option<Vec<u8>> {
        let used = (self.0.len() - start) as u32;
        self.0.resize(self.0.len().next_multiple_of(PAGE_SIZE), 0);
        let (padded, start) = ((self.0.len() - start) as u32, start as u32);
        let mut header = format!("{name:\0<8}").into_bytes();
        header.extend(words([used, start, padded, start, 0, 0, 0, flags]));
        (used > 0).then_some(header)
    }
}
