//! KVMi v7's framing. Integers are little-endian, and padding must be zero.

use hbp_core::{Error, ErrorKind, Result};

pub(crate) const HEADER: usize = 8;
pub(crate) const LARGEST_BODY: usize = 8184;
/// The error code and padding that start every answer to a command.
pub(crate) const STATUS: usize = 8;

pub(crate) const EVENT_REPLY: u16 = 0;
pub(crate) const EVENT: u16 = 1;

pub(crate) const NOT_ALLOWED: i32 = -1;
pub(crate) const NO_SUCH_PAGE: i32 = -2;
pub(crate) const NOT_STARTED: i32 = -11;
pub(crate) const INVALID: i32 = -22;
pub(crate) const UNSUPPORTED: i32 = -95;
pub(crate) const UNKNOWN_COMMAND: i32 = -1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub id: u16,
    pub size: usize,
    pub seq: u32,
}

impl Header {
    /// The header of the message that `input` starts with, once all of that message is there.
    pub(crate) fn of_whole_message(input: &[u8]) -> Result<Option<Self>> {
        if input.len() < HEADER {
            return Ok(None);
        }
        let fields = Fields(input);
        let (id, size, seq) = (fields.u16(0), fields.u16(2).into(), fields.u32(4));
        if size > LARGEST_BODY {
            return Err(malformed(format!(
                "an oversized message of {size} bytes (the limit is {LARGEST_BODY})"
            )));
        }
        Ok((input.len() >= HEADER + size).then_some(Self { id, size, seq }))
    }
}

/// Reads fields from bytes whose length has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// Checks that `bytes` hold a `what` of `size` bytes. A later kernel may have appended more.
    pub(crate) fn new(bytes: &'a [u8], size: usize, what: &str) -> Result<Self> {
        if bytes.len() < size {
            let found = bytes.len();
            return Err(malformed(format!(
                "a truncated {what} of {found} bytes instead of {size}"
            )));
        }
        Ok(Self(bytes))
    }

    pub(crate) fn after(self, offset: usize) -> Self {
        Self(&self.0[offset..])
    }

    pub(crate) fn array<const N: usize>(self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    pub(crate) fn u8(self, offset: usize) -> u8 {
        self.0[offset]
    }

    pub(crate) fn u16(self, offset: usize) -> u16 {
        u16::from_le_bytes(self.array(offset))
    }

    pub(crate) fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.array(offset))
    }

    pub(crate) fn u64(self, offset: usize) -> u64 {
        u64::from_le_bytes(self.array(offset))
    }
}

/// Appends a message to `output`, with the body that `body` appends.
pub(crate) fn append(output: &mut Vec<u8>, id: u16, seq: u32, body: impl FnOnce(&mut Vec<u8>)) {
    let start = output.len();
    words(output, [u64::from(id) | u64::from(seq) << 32]);
    body(output);
    let size = output.len() - start - HEADER;
    debug_assert!(size <= LARGEST_BODY);
    output[start + 2..start + 4].copy_from_slice(&(size as u16).to_le_bytes());
}

/// Every structure is padded to 64-bit words, so small fields are shifted into place in one.
pub(crate) fn words(output: &mut Vec<u8>, words: impl IntoIterator<Item = u64>) {
    output.extend(words.into_iter().flat_map(u64::to_le_bytes));
}

pub(crate) fn malformed(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Host, format!("the KVMi host sent {what}"))
        .cure("check that the host's kernel and QEMU are both from KVM-VMI's kvmi-v7 branch")
}

/// The error for a command that the host answered with `status`.
pub(crate) fn refusal(command: &str, status: i32) -> Error {
    let refused =
        |kind, why: &str| Error::new(kind, format!("the KVMi host refused {command}: {why}"));
    match status {
        NOT_ALLOWED => refused(ErrorKind::Unsupported, "it is not allowed")
            .cure("let QEMU's introspection object allow every command and event"),
        UNSUPPORTED | UNKNOWN_COMMAND => refused(ErrorKind::Unsupported, "it is not supported")
            .cure("use a kvmi-v7 kernel on an Intel CPU with EPT"),
        NOT_STARTED => refused(ErrorKind::Host, "the vCPU has not started")
            .cure("wait until the guest has booted"),
        NO_SUCH_PAGE => refused(ErrorKind::Host, "there is no such page"),
        INVALID => refused(ErrorKind::Host, "an argument is invalid"),
        _ => refused(ErrorKind::Host, &format!("error {status}")),
    }
}
