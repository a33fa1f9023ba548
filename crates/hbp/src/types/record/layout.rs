//! What to copy for one target's [`Recorded`], and how the hypervisor fetches it.

use std::sync::Arc;

use hbp_core::fast_path::{Base, Fetch, Record, SiteTable};
use hbp_core::{Error, ErrorKind, Gva};
use hbp_os::{Convention, Family, Os, Process, ValueKind};

use super::{Contents, Extent, Fields, MAX_ARGUMENTS, MAX_BYTES, Recorded};

const RSP: u8 = 4;

/// [`Fields`] as they apply to one target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub convention: Convention,
    pub process: bool,
    on_stack: usize,
    pub behind: Vec<(usize, Extent)>,
    pub values: Vec<Arc<str>>,
}

impl Layout {
    pub(crate) fn new(fields: &Fields, os: Option<&dyn Os>, target: &str) -> Self {
        let mut fields = fields.clone();
        let signature = os
            .filter(|_| fields.typed)
            .and_then(|os| os.signature(target));
        let parameters = signature.iter().flat_map(|signature| &signature.parameters);
        for (index, parameter) in parameters.take(MAX_ARGUMENTS).enumerate() {
            let declared = fields.behind.iter().any(|&(other, _)| other == index);
            fields = match parameter.kind {
                ValueKind::CString if !declared => fields.string(index),
                _ => fields.arguments(index + 1),
            };
        }
        let convention = os.map_or(Convention::SystemV, Os::convention);
        Self {
            convention,
            process: fields.process,
            on_stack: fields
                .arguments
                .saturating_sub(convention.registers().len()),
            behind: fields.behind,
            values: fields.values,
        }
    }

    pub(crate) fn stack_arguments(&self) -> impl Iterator<Item = usize> {
        (self.convention.registers().len()..).take(self.on_stack)
    }

    /// Appends its fetches to `recipe`, unless they would exceed the hypervisor's limits.
    pub(crate) fn extend(&self, mut recipe: Vec<Fetch>, os: Option<&dyn Os>) -> Option<Vec<Fetch>> {
        let (registers, first_slot) = (self.convention.registers(), recipe.len());
        for index in self.stack_arguments() {
            let mut slot = Fetch::new(Base::Register(RSP), self.convention.stack_offset(index), 8);
            slot.required = true;
            recipe.push(slot);
        }
        for &(argument, extent) in &self.behind {
            let base = match registers.get(argument) {
                Some(&number) => Base::Register(number as u8),
                None => Base::Fetched((first_slot + argument - registers.len()) as u8),
            };
            let mut fetch = Fetch::new(base, 0, extent.length() as u16);
            fetch.string = extent == Extent::String;
            // hbp can read Windows' pages in transition, which are absent to the hypervisor.
            fetch.required = os.is_some_and(|os| os.family() == Family::Windows);
            recipe.push(fetch);
        }
        let bytes: usize = recipe.iter().map(|fetch| usize::from(fetch.length)).sum();
        let fits = recipe.len() <= SiteTable::MAX_FETCHES && bytes <= SiteTable::MAX_BYTES;
        (fits && self.values.is_empty()).then_some(recipe)
    }

    /// Reads a record whose copies, from number `first` on, were made by [`extend`](Self::extend)'s
    /// fetches.
    pub(crate) fn read(
        &self,
        record: &Record,
        first: usize,
        target: Arc<str>,
        process: Option<Process>,
    ) -> Recorded {
        let mut copies = (first..).map(|index| record.copy(index).unwrap_or_default());
        let word = |(address, bytes): (Gva, &[u8])| {
            bytes
                .try_into()
                .map(u64::from_le_bytes)
                .map_err(|_| absent(address))
        };
        let stack = copies.by_ref().take(self.on_stack).map(word).collect();
        let behind =
            self.behind
                .iter()
                .zip(copies)
                .map(|(&(argument, extent), (address, bytes))| {
                    let whole = match bytes.split_last() {
                        Some((0, text)) if extent == Extent::String => Ok(text),
                        _ if bytes.len() == extent.length() => Ok(bytes),
                        _ => Err(absent(address + bytes.len() as u64)),
                    };
                    (argument, whole.map(Vec::from))
                });
        Recorded(Box::new(Contents {
            vcpu: record.vcpu,
            target,
            time: record.time,
            registers: record.registers.clone(),
            convention: self.convention,
            stack,
            process: process.filter(|_| self.process).map(Ok),
            behind: behind.collect(),
            values: Vec::new(),
        }))
    }
}

impl Extent {
    fn length(self) -> usize {
        match self {
            Self::String => MAX_BYTES,
            Self::Bytes(length) => length,
        }
    }
}

fn absent(address: Gva) -> Error {
    Error::new(
        ErrorKind::Unreadable,
        format!("guest address {address} is not in memory"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_behind_a_stack_argument_is_fetched_through_its_slot() {
        let layout = Layout::new(&Fields::new().string(7).bytes(0, 4), None, "f");
        let earlier = Fetch::new(Base::KernelGs, 0, 8);
        let recipe = layout.extend(vec![earlier], None).unwrap();
        let starts = Vec::from_iter(recipe[1..].iter().map(|fetch| (fetch.base, fetch.offset)));
        let stack = Base::Register(RSP);
        assert_eq!(
            starts,
            [
                (stack, 8),
                (stack, 16),
                (Base::Fetched(2), 0),
                (Base::Register(7), 0)
            ]
        );

        let mut record = Record::default();
        for bytes in [&[0; 8][..], &[0; 8], &9_u64.to_le_bytes(), b"text\0", b"ab"] {
            record.push_copy(Gva(0xffe), bytes);
        }
        let recorded = layout.read(&record, 1, "f".into(), None);
        assert_eq!(
            (recorded.arg(7), recorded.string(7).unwrap()),
            (9, "text".into())
        );
        assert_eq!(recorded.bytes(0), Err(absent(Gva(0x1000))));
    }

    #[test]
    fn too_many_strings_make_no_recipe() {
        let strings =
            |count| Layout::new(&(0..count).fold(Fields::new(), Fields::string), None, "f");
        assert!(strings(4).extend(Vec::new(), None).is_some());
        assert!(strings(5).extend(Vec::new(), None).is_none());
    }
}
