//! Address types, which do not mix.

use std::fmt;
use std::ops::{Add, Sub};

/// The size of a frame in bytes.
pub const PAGE_SIZE: usize = 4096;

const OFFSET_BITS: u64 = PAGE_SIZE as u64 - 1;

/// The bits of CR3, or of a page-table entry, that hold a physical address.
pub(crate) const FRAME_BITS: u64 = 0x000f_ffff_ffff_f000;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
}

number!(
    /// A guest virtual address. Arithmetic wraps, since the guest chooses the values.
    Gva(u64), "{:#x}"
);
number!(
    /// A guest physical address. Arithmetic wraps, since the guest chooses the values.
    Gpa(u64), "{:#x}"
);
number!(
    /// The number of a 4 KiB guest physical frame.
    Gfn(u64), "{:#x}"
);
number!(
    /// A virtual CPU, counted from zero.
    VcpuId(u16), "{}"
);
number!(
    /// One of the hypervisor's alternative maps of guest physical memory.
    ViewId(u16), "{}"
);

macro_rules! byte_address {
    ($name:ident) => {
        impl $name {
            /// The position within the 4 KiB page.
            pub const fn offset(self) -> usize {
                (self.0 & OFFSET_BITS) as usize
            }

            /// The first address of the 4 KiB page.
            pub const fn page(self) -> Self {
                Self(self.0 & !OFFSET_BITS)
            }

            /// How many bytes remain in the 4 KiB page, this one included.
            pub const fn left_in_page(self) -> usize {
                PAGE_SIZE - self.offset()
            }
        }

        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }
        }

        impl Sub<u64> for $name {
            type Output = Self;
            fn sub(self, bytes: u64) -> Self {
                Self(self.0.wrapping_sub(bytes))
            }
        }

        impl From<u64> for $name {
            fn from(address: u64) -> Self {
                Self(address)
            }
        }
    };
}

byte_address!(Gva);
byte_address!(Gpa);

impl Gva {
    /// Whether this lies in the upper half, where kernels live.
    pub const fn is_kernel(self) -> bool {
        self.0 >> 63 == 1
    }
}

impl Gpa {
    /// The frame that holds this address.
    #[doc(hidden)]
    pub const fn frame(self) -> Gfn {
        Gfn(self.0 >> 12)
    }
}

impl Gfn {
    /// The address `offset` bytes into this frame.
    pub const fn at(self, offset: usize) -> Gpa {
        Gpa((self.0 << 12).wrapping_add(offset as u64))
    }
}

impl VcpuId {
    /// This vCPU's place in a list of all.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl ViewId {
    /// The map that the guest uses when nobody monitors it.
    pub const HOST: Self = Self(0);
}

/// The top table of an address space: CR3 without its PCID and flag bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Root(Gpa);

impl Root {
    /// The root that a CR3 value, or a table's physical address, names.
    pub const fn from_cr3(cr3: u64) -> Self {
        Self(Gpa(cr3 & FRAME_BITS))
    }

    /// Where the top table lies.
    pub const fn table(self) -> Gpa {
        self.0
    }
}

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
