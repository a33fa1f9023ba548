//! Guest memory that an input can damage, and that is put right again afterwards.

use std::collections::BTreeSet;

use hbp_core::{Error, ErrorKind, Gpa, GuestMemory, PAGE_SIZE, Result};
use hbp_sim::Machine;

pub(crate) struct Ram {
    bytes: Vec<u8>,
    /// What each write replaced, oldest first.
    replaced: Vec<(usize, Vec<u8>)>,
    words_read: Option<BTreeSet<Gpa>>,
}

impl Ram {
    pub(crate) fn new(size: usize) -> Self {
        Self {
            bytes: vec![0; size],
            replaced: Vec::new(),
            words_read: None,
        }
    }

    /// A copy, because the model's own code would be counted and timed with the parser's.
    pub(crate) fn of(machine: &Machine, size: usize) -> Self {
        let (mut ram, mut page) = (Self::new(size), [0; PAGE_SIZE]);
        for at in (0..size).step_by(PAGE_SIZE) {
            machine.read_physical(Gpa(at as u64), &mut page).unwrap();
            if page != [0; PAGE_SIZE] {
                ram.bytes[at..][..PAGE_SIZE].copy_from_slice(&page);
            }
        }
        ram
    }

    /// The words that `reader` looks at, less the zeros in long reads.
    pub(crate) fn words_read_by(&mut self, reader: impl FnOnce(&mut Self)) -> Vec<Gpa> {
        self.words_read = Some(BTreeSet::new());
        reader(self);
        self.words_read.take().into_iter().flatten().collect()
    }

    /// Takes `input` as edits of 12 bytes: which of `words`, how to change it, and a value.
    pub(crate) fn damage(&mut self, words: &[Gpa], input: &[u8]) {
        for &[low, high, how, _, ref value @ ..] in input.as_chunks::<12>().0 {
            let word = |number: u16| words[usize::from(number) % words.len()];
            let (at, value) = (
                word(u16::from_le_bytes([low, high])),
                u64::from_le_bytes(*value),
            );
            let old = self.read_u64(at).unwrap();
            let shift = how & 0x38;
            let nudge = |base: u64| base.wrapping_add_signed((value >> 16) as i16 as i64);
            let new = match how % 8 {
                0 | 1 => value,
                2 => old ^ value,
                3 => old & !(0xff << shift) | (value & 0xff) << shift,
                4 => old & !(0xffff_ffff << shift) | (value & 0xffff_ffff) << shift,
                5 => nudge(old),
                // Other words' values make loops, and pointers to the wrong type.
                6 => self.read_u64(word(value as u16)).unwrap(),
                _ => nudge(self.read_u64(word(value as u16)).unwrap()),
            };
            self.write(at, &new.to_le_bytes()).unwrap();
        }
    }

    pub(crate) fn writes(&self) -> usize {
        self.replaced.len()
    }

    pub(crate) fn mend(&mut self) {
        for (at, bytes) in self.replaced.drain(..).rev() {
            self.bytes[at..][..bytes.len()].copy_from_slice(&bytes);
        }
    }

    fn part(&mut self, at: Gpa, length: usize) -> Result<&mut [u8]> {
        let rest = self.bytes.get_mut(at.0 as usize..);
        rest.and_then(|rest| rest.get_mut(..length))
            .ok_or_else(|| Error::new(ErrorKind::Unreadable, "there is no RAM there"))
    }
}

impl GuestMemory for Ram {
    fn read(&mut self, at: Gpa, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(self.part(at, buffer.len())?);
        if let Some(words) = &mut self.words_read {
            let all = (at.0 as usize & !7..at.0 as usize + buffer.len()).step_by(8);
            let matters = |&word: &usize| buffer.len() <= 256 || self.bytes[word..][..8] != [0; 8];
            words.extend(all.filter(matters).map(|word| Gpa(word as u64)));
        }
        Ok(())
    }

    fn write(&mut self, at: Gpa, bytes: &[u8]) -> Result<()> {
        let part = self.part(at, bytes.len())?;
        let old = part.to_vec();
        part.copy_from_slice(bytes);
        self.replaced.push((at.0 as usize, old));
        Ok(())
    }
}
