//! The six pages that cases run in, and the listings that fill them.
//!
//! Code runs in the kernel's mode with interrupts on. It takes three arguments as System V passes
//! them, and may change any register but R15. `hbp-test-guest` knows [`START`], the two handlers
//! and the number of pages.

use hbp_core::{Gva, PAGE_SIZE};

const fn page(number: u64) -> u64 {
    0x20_0000 + number * PAGE_SIZE as u64
}

/// Code that is never trapped.
pub(super) const START: Gva = Gva(page(0));
pub(super) const ON_TRAP: Gva = START;
pub(super) const ON_FAULT: Gva = Gva(page(0) + 0x40);
pub(super) const ON_INTERRUPT: Gva = Gva(page(0) + 0x80);
const EVICT: Gva = Gva(page(0) + 0xa0);
const OWN_INT3: Gva = Gva(page(0) + 0xc0);
const HELPERS: Gva = Gva(page(0) + 0x100);
/// Holds the address of [`LAZY`]'s page-table entry.
const LAZY_ENTRY: Gva = Gva(page(1) - 8);
/// How many exceptions the guest has handled, and the sum of their RIPs.
pub(super) const EXCEPTIONS: Gva = Gva(page(1));
const PLACES: Gva = Gva(page(1) + 8);
const CELL: Gva = Gva(page(1) + 0x40);
const BUFFER: Gva = Gva(page(1) + 0x100);
/// The page that gets the breakpoints. Its two neighbours can hold code too.
pub(super) const CODE: Gva = Gva(page(3));
pub(super) const AFTER: Gva = Gva(page(4));
/// Absent from a call of `EVICT` until it is touched.
pub(super) const LAZY: Gva = Gva(page(5));
pub(super) const SIZE: usize = 6 * PAGE_SIZE;

/// In a listing, each of these stands for four bytes.
const NAMES: [(&str, Gva); 10] = [
    ("START", START),
    ("EVICT", EVICT),
    ("OWN_INT3", OWN_INT3),
    ("LAZY_ENTRY", LAZY_ENTRY),
    ("EXCEPTIONS", EXCEPTIONS),
    ("PLACES", PLACES),
    ("CELL", CELL),
    ("BUFFER", BUFFER),
    ("CODE", CODE),
    ("LAZY", LAZY),
];

const RESIDENTS: [(Gva, &str); 5] = [
    (
        ON_TRAP,
        "50                        ; push rax
         48 8b 44 24 08            ; mov rax, [rsp + 8]
         f0 48 01 04 25 PLACES     ; lock add [PLACES], rax
         f0 48 ff 04 25 EXCEPTIONS ; lock inc qword [EXCEPTIONS]
         58                        ; pop rax
         48 cf                     ; iretq",
    ),
    (
        ON_FAULT,
        "48 89 04 24               ; mov [rsp], rax: over the error code
         48 8b 04 25 LAZY_ENTRY    ; mov rax, [LAZY_ENTRY]
         80 08 01                  ; or byte [rax], 1
         eb b0                     ; jmp ON_TRAP + 1",
    ),
    (ON_INTERRUPT, "48 cf ; iretq"),
    (
        EVICT,
        "48 8b 04 25 LAZY_ENTRY    ; mov rax, [LAZY_ENTRY]
         80 20 fe                  ; and byte [rax], ~1
         0f 01 3c 25 LAZY          ; invlpg [LAZY]
         31 c0 c3                  ; xor eax, eax; ret",
    ),
    (OWN_INT3, "cc c3 ; int3; ret"),
];

/// `(address)`: returns the eight bytes there.
pub(super) const LOAD: &str = "48 8b 07 c3 ; mov rax, [rdi]; ret";
/// `(address, value)`
pub(super) const STORE: &str = "48 89 37 31 c0 c3 ; mov [rdi], rsi; xor eax, eax; ret";
/// `(address, value)`
pub(super) const STORE_BYTE: &str = "40 88 37 31 c0 c3 ; mov [rdi], sil; xor eax, eax; ret";
/// `(address, count)`: a hash of these bytes, loaded one by one.
pub(super) const SCAN: &str = "
    31 c0       ; xor eax, eax
    0f b6 17    ; next: movzx edx, byte [rdi]
    48 6b c0 1f ; imul rax, rax, 31
    48 01 d0    ; add rax, rdx
    48 ff c7    ; inc rdi
    48 ff ce    ; dec rsi
    75 ee       ; jnz next
    c3          ; ret";
/// `(argument, routine, count)`: the sum of `routine(argument, n)`, for n from `count` down to 1.
pub(super) const REPEAT: &str = "
    49 89 fc    ; mov r12, rdi
    48 89 f3    ; mov rbx, rsi
    48 89 d5    ; mov rbp, rdx
    45 31 ed    ; xor r13d, r13d
    4c 89 e7    ; next: mov rdi, r12
    48 89 ee    ; mov rsi, rbp
    ff d3       ; call rbx
    49 01 c5    ; add r13, rax
    48 ff cd    ; dec rbp
    75 f0       ; jnz next
    4c 89 e8    ; mov rax, r13
    c3          ; ret";

/// The pages as a case finds them.
pub(super) struct Arena {
    pub bytes: Vec<u8>,
    next_helper: Gva,
}

impl Arena {
    pub(super) fn new(lazy_entry: Gva) -> Self {
        let mut arena = Self {
            bytes: vec![0; SIZE],
            next_helper: HELPERS,
        };
        // Neighbours differ, so a read of the wrong bytes shows. None is an int3.
        let pattern: [u8; 199] = std::array::from_fn(|index| index as u8 + 1);
        for chunk in arena.bytes[2 * PAGE_SIZE..].chunks_mut(pattern.len()) {
            chunk.copy_from_slice(&pattern[..chunk.len()]);
        }
        arena.write(LAZY_ENTRY, &lazy_entry.0.to_le_bytes());
        for (at, listing) in RESIDENTS {
            arena.put(at, listing);
        }
        arena
    }

    /// Assembles a listing at `at`. Each line has bytes in hexadecimal, then a comment. A `*` stands
    /// before a site, once for each time that it is executed. Returns those executions.
    pub(super) fn put(&mut self, at: Gva, listing: &str) -> Vec<Gva> {
        let (bytes, sites) = assemble(listing);
        self.write(at, &bytes);
        sites.into_iter().map(|offset| at + offset).collect()
    }

    /// Assembles a listing where nothing is trapped.
    pub(super) fn helper(&mut self, listing: &str) -> Gva {
        let (at, (bytes, _)) = (self.next_helper, assemble(listing));
        self.write(at, &bytes);
        self.next_helper = at + bytes.len() as u64;
        at
    }

    fn write(&mut self, at: Gva, bytes: &[u8]) {
        self.bytes[(at.0 - START.0) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn assemble(listing: &str) -> (Vec<u8>, Vec<u64>) {
    let (mut bytes, mut sites) = (Vec::new(), Vec::new());
    let code = listing.lines().filter_map(|line| line.split(';').next());
    for word in code.flat_map(str::split_whitespace) {
        if word == "*" {
            sites.push(bytes.len() as u64);
        } else if let Ok(byte) = u8::from_str_radix(word, 16) {
            bytes.push(byte);
        } else {
            let named = NAMES.iter().find(|(name, _)| *name == word);
            let (_, address) = named.expect("the suite's listings use only known names");
            bytes.extend((address.0 as u32).to_le_bytes());
        }
    }
    (bytes, sites)
}
