//! Structures from a PDB's type stream.
//!
//! pdb2's own reader of field lists recurses and allocates as the file tells it to, so a damaged
//! one could abort the process. The few kinds of record that layouts need are read here.

use super::clean;
use super::structures::{Bits, Field, Structure, Structures};

const LF_FIELDLIST: u16 = 0x1203;
const LF_BITFIELD: u16 = 0x1205;
const LF_INDEX: u16 = 0x1404;
const LF_CLASS: u16 = 0x1504;
const LF_STRUCTURE: u16 = 0x1505;
const LF_UNION: u16 = 0x1506;
const LF_MEMBER: u16 = 0x150d;
const LF_NESTTYPE: u16 = 0x1510;
const LF_CLASS2: u16 = 0x1608;
const LF_STRUCTURE2: u16 = 0x1609;
const LF_UNION2: u16 = 0x160a;
const LF_PAD0: u8 = 0xf0;
const FORWARD_REFERENCE: u16 = 1 << 7;

/// `None` if the stream is damaged.
pub(super) fn structures(stream: &[u8]) -> Option<Structures> {
    let mut structures = Structures::default();
    if stream.is_empty() {
        return Some(structures);
    }
    let types = Types::index(stream)?;
    // Structures may share a list of fields, but not so often that reading them takes for ever.
    let mut budget = stream.len() * 8;
    for &(kind, mut record) in &types.records {
        let (properties, list) = match kind {
            LF_CLASS | LF_STRUCTURE | LF_UNION => (record.skip(2)?.u16()?, record.u32()?),
            LF_CLASS2 | LF_STRUCTURE2 | LF_UNION2 => (record.u16()?, record.skip(2)?.u32()?),
            _ => continue,
        };
        if properties & FORWARD_REFERENCE != 0 {
            continue;
        }
        if !matches!(kind, LF_UNION | LF_UNION2) {
            record.skip(8)?;
        }
        if matches!(kind, LF_CLASS2 | LF_STRUCTURE2 | LF_UNION2) {
            let _member_count = record.number()?;
        }
        let (size, name) = (record.number()?, clean(record.name()?));
        let fields = types.fields(list, &mut budget)?;
        structures.insert(name, Structure { size, fields });
    }
    Some(structures)
}

struct Types<'a> {
    first: u32,
    records: Vec<(u16, Cursor<'a>)>,
}

impl<'a> Types<'a> {
    fn index(stream: &'a [u8]) -> Option<Self> {
        let mut header = Cursor(stream);
        let (header_size, first) = (header.skip(4)?.u32()?, header.u32()?);
        let (mut rest, mut records) = (Cursor(stream.get(header_size as usize..)?), Vec::new());
        while !rest.0.is_empty() {
            let length = rest.u16()?;
            let mut record = Cursor(rest.0.split_off(..length.into())?);
            records.push((record.u16()?, record));
        }
        Some(Self { first, records })
    }

    fn get(&self, index: u32, kind: u16) -> Option<Cursor<'a>> {
        let record = self.records.get(index.checked_sub(self.first)? as usize)?;
        (record.0 == kind).then_some(record.1)
    }

    /// A list's data members, up to the first thing that C does not have.
    fn fields(&self, list: u32, budget: &mut usize) -> Option<Vec<Field>> {
        let (mut fields, mut next) = (Vec::new(), self.get(list, LF_FIELDLIST));
        while let Some(mut list) = next.take() {
            *budget = budget.checked_sub(list.0.len())?;
            while let Some(kind @ (LF_MEMBER | LF_NESTTYPE | LF_INDEX)) = list.u16() {
                let of = list.skip(2)?.u32()?;
                match kind {
                    LF_MEMBER => fields.push(Field {
                        offset: list.number()?,
                        name: clean(list.name()?),
                        bits: self.bits(of),
                        inner: None,
                    }),
                    LF_NESTTYPE => _ = list.name()?,
                    _ => next = self.get(of, LF_FIELDLIST),
                }
                while list.0.first().is_some_and(|&byte| byte >= LF_PAD0) {
                    list.skip(1)?;
                }
            }
        }
        Some(fields)
    }

    fn bits(&self, index: u32) -> Option<Bits> {
        let [length, position] = self.get(index, LF_BITFIELD)?.skip(4)?.bytes()?;
        Bits::new(position.into(), length.into())
    }
}

#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn skip(&mut self, count: usize) -> Option<&mut Self> {
        self.0 = self.0.get(count..)?;
        Some(self)
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.bytes().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// A small number stands for itself. A large one follows a tag that gives its width.
    fn number(&mut self) -> Option<u64> {
        match self.u16()? {
            small @ ..0x8000 => Some(small.into()),
            0x8000 => self.bytes().map(|[byte]| byte.into()),
            0x8001 | 0x8002 => self.u16().map(u64::from),
            0x8003 | 0x8004 => self.u32().map(u64::from),
            0x8009 | 0x800a => self.bytes().map(u64::from_le_bytes),
            _ => None,
        }
    }

    fn name(&mut self) -> Option<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0)?;
        Some(&self.0.split_off(..=length)?[..length])
    }
}
