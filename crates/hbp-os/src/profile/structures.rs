//! The layouts of a kernel's structures.

use hbp_core::{Error, ErrorKind, near_matches, printable};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(super) struct Structures(FxHashMap<Box<str>, Structure>);

pub(super) struct Structure {
    pub(super) size: u64,
    pub(super) fields: Vec<Field>,
}

pub(super) struct Field {
    pub(super) name: Box<str>,
    pub(super) offset: u64,
    pub(super) bits: Option<Bits>,
    /// The type of an anonymous member, whose fields count as the outer structure's own.
    pub(super) inner: Option<Box<str>>,
}

/// Where a bit field lies in the word at its offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits {
    position: u32,
    length: u32,
}

impl Bits {
    pub(super) fn new(position: u32, length: u32) -> Option<Self> {
        (position < 64 && (1..=64).contains(&length)).then_some(Self { position, length })
    }

    /// The field's value in `word`.
    pub(crate) fn of(self, word: u64) -> u64 {
        (word >> self.position) & (u64::MAX >> (64 - self.length))
    }
}

impl Structures {
    /// The first definition of a name stays.
    pub(super) fn insert(&mut self, name: Box<str>, structure: Structure) {
        self.0.entry(name).or_insert(structure);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn size(&self, structure: &str) -> Option<u64> {
        Some(self.0.get(structure)?.size)
    }

    pub(super) fn offset(&self, structure: &str, field: &str) -> Option<u64> {
        let mut fields = self.fields(structure).into_iter();
        fields.find_map(|(name, offset)| (name == field).then_some(offset))
    }

    pub(super) fn bits(&self, structure: &str, field: &str) -> Option<Bits> {
        let mut fields = self.0.get(structure)?.fields.iter();
        fields.find(|found| &*found.name == field)?.bits
    }

    /// Says which of the two names `place` lacks, and which come near.
    pub(super) fn unknown(&self, structure: &str, field: &str, place: &str) -> Error {
        let shown = printable(structure.as_bytes());
        let (cause, near) = if self.0.contains_key(structure) {
            let names = self.fields(structure).into_iter().map(|(name, _)| name);
            let cause = format!("no field `{}` in `{shown}`", printable(field.as_bytes()));
            (cause, near_matches(field, names))
        } else {
            let names = self.0.keys().map(|name| &**name);
            let cause = format!("no structure `{shown}`");
            (cause, near_matches(structure, names))
        };
        let error = Error::new(ErrorKind::NotFound, format!("{cause} in {place}"));
        match near {
            _ if self.is_empty() => error.cure("use a profile that has types: a PDB or ISF file"),
            near if near.is_empty() => error.cure("check the spelling"),
            near => error.cure(format!("did you mean {}?", near.join(", "))),
        }
    }

    /// A structure's own fields, then those of its anonymous members.
    fn fields(&self, structure: &str) -> Vec<(&str, u64)> {
        // Each type is entered once, so one that claims to contain itself does no harm.
        let (mut fields, mut seen) = (Vec::new(), FxHashSet::default());
        let mut pending = vec![(structure, 0_u64)];
        while let Some((name, base)) = pending.pop() {
            let Some(found) = self.0.get(name).filter(|_| seen.insert(name)) else {
                continue;
            };
            for field in &found.fields {
                let offset = base.wrapping_add(field.offset);
                fields.push((&*field.name, offset));
                pending.extend(field.inner.as_deref().map(|inner| (inner, offset)));
            }
        }
        fields
    }
}
