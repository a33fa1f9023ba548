//! Fetching the instruction at RIP, and the cache of decoded instructions.

use hbp_core::{AddressSpace, CacheCounts, Gpa, GuestMemory, Result, VcpuId};
use hbp_emulate::Instruction;
use rustc_hash::FxHashMap;

use super::touches::may_fetch;
use super::{Engine, if_present};

/// How many instructions are kept. Past that the cache starts afresh.
const MOST_INSTRUCTIONS: usize = 1 << 15;

/// The instruction at a vCPU's RIP, as the guest believes it to be.
#[derive(Clone, Copy)]
pub(super) struct Fetched {
    pub at: Gpa,
    pub bytes: [u8; 16],
    pub instruction: Option<Instruction>,
    /// Where it goes on, if it crosses into another page.
    pub rest: Option<Gpa>,
}

impl Fetched {
    #[inline]
    fn undecoded(at: Gpa, bytes: [u8; 16]) -> Self {
        Self {
            at,
            bytes,
            instruction: None,
            rest: None,
        }
    }

    pub(super) fn length(&self) -> usize {
        self.instruction.as_ref().map_or(1, Instruction::length)
    }

    /// Its bytes in each frame.
    pub(super) fn spans(&self) -> impl Iterator<Item = (Gpa, usize)> + use<> {
        let first = self.length().min(self.at.left_in_page());
        let second = self.length() - first;
        std::iter::once((self.at, first)).chain(self.rest.map(|rest| (rest, second)))
    }
}

/// An entry is good only while the bytes are the same, so any write drops it, even one that sends
/// no event.
pub(super) struct Decoded {
    known: Option<FxHashMap<Gpa, (u128, Instruction)>>,
    counts: CacheCounts,
}

impl Default for Decoded {
    fn default() -> Self {
        Self {
            known: Some(FxHashMap::default()),
            counts: CacheCounts::default(),
        }
    }
}

impl Decoded {
    pub(super) fn keep(&mut self, on: bool) {
        self.known = on.then(FxHashMap::default);
    }

    pub(super) fn counts(&self) -> CacheCounts {
        self.counts
    }

    /// Fills in the instruction, if it ends within its frame. It is large, so it is copied once.
    #[inline]
    fn decode(&mut self, fetched: &mut Fetched) {
        let (at, now) = (fetched.at, u128::from_le_bytes(fetched.bytes));
        match self.known.as_ref().and_then(|known| known.get(&at)) {
            Some((then, instruction))
                if ((then ^ now).trailing_zeros() / 8) as usize >= instruction.length() =>
            {
                self.counts.hits += 1;
                fetched.instruction = Some(*instruction);
            }
            _ => fetched.instruction = self.learn(at, &fetched.bytes),
        }
    }

    #[inline(never)]
    fn learn(&mut self, at: Gpa, bytes: &[u8; 16]) -> Option<Instruction> {
        self.counts.misses += 1;
        let instruction = Instruction::decode(&bytes[..at.left_in_page().min(16)])?;
        if let Some(known) = &mut self.known {
            if known.len() >= MOST_INSTRUCTIONS {
                known.clear();
            }
            known.insert(at, (u128::from_le_bytes(*bytes), instruction));
        }
        Some(instruction)
    }
}

impl Engine {
    /// Where the vCPU's RIP leads, unless fetching from it would fault.
    #[inline]
    pub(super) fn locate(&mut self, id: VcpuId) -> Result<Option<Gpa>> {
        let vcpu = &mut self.vcpus[id.index()];
        let registers = &vcpu.event.registers;
        if vcpu.code.is_none() && registers.long_mode() {
            let walk = self
                .ledger
                .walk(AddressSpace::of(registers), registers.ip())?;
            vcpu.code = walk
                .mapping
                .filter(|mapping| may_fetch(mapping, registers))
                .map(|mapping| mapping.gpa);
        }
        Ok(vcpu.code)
    }

    /// Fills in the vCPU's `fetched`, unless there is no code at its RIP.
    #[inline]
    pub(super) fn fetch(&mut self, id: VcpuId) -> Result<()> {
        match self.vcpus[id.index()].fetched {
            Some(_) => Ok(()),
            None => self.fetch_anew(id),
        }
    }

    fn fetch_anew(&mut self, id: VcpuId) -> Result<()> {
        let Some(at) = self.locate(id)? else {
            return Ok(());
        };
        let (mut bytes, near) = ([0; 16], at.left_in_page().min(16));
        if if_present(self.ledger.read(at, &mut bytes[..near]))?.is_none() {
            return Ok(());
        }
        let vcpu = &mut self.vcpus[id.index()];
        let registers = &vcpu.event.registers;
        let fetched = vcpu.fetched.insert(Fetched::undecoded(at, bytes));
        if !registers.code64 {
            return Ok(());
        }
        self.decoded.decode(fetched);
        if fetched.instruction.is_none() && near < 16 {
            let next = registers.ip() + near as u64;
            let walk = self.ledger.walk(AddressSpace::of(registers), next)?;
            if let Some(mapping) = walk.mapping.filter(|mapping| may_fetch(mapping, registers))
                && if_present(self.ledger.read(mapping.gpa, &mut fetched.bytes[near..]))?.is_some()
            {
                fetched.instruction = Instruction::decode(&fetched.bytes);
                fetched.rest = fetched.instruction.map(|_| mapping.gpa);
            }
        }
        Ok(())
    }

    /// The instruction at the vCPU's RIP, if it can be decoded.
    #[inline]
    pub(super) fn instruction(&mut self, id: VcpuId) -> Result<Option<&Instruction>> {
        self.fetch(id)?;
        let fetched = self.vcpus[id.index()].fetched.as_ref();
        Ok(fetched.and_then(|fetched| fetched.instruction.as_ref()))
    }

    /// Decodes a site when it is armed, so that its first hit is like the others.
    pub(super) fn decode_ahead(&mut self, at: Gpa) -> Result<()> {
        let mut bytes = [0; 16];
        self.ledger
            .read(at, &mut bytes[..at.left_in_page().min(16)])?;
        self.decoded.decode(&mut Fetched::undecoded(at, bytes));
        Ok(())
    }
}
