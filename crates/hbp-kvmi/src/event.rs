//! The events that the host sends, and the replies to them.

use hbp_core::{Gpa, Gva, LoadData, Registers, Result, Rights, VcpuId, ViewId, Violation};

use crate::registers;
use crate::wire::{self, Fields, malformed, words};

pub(crate) const UNHOOK: u8 = 0;
pub(crate) const CR: u8 = 1;
pub(crate) const BREAKPOINT: u8 = 4;
pub(crate) const PF: u8 = 6;
pub(crate) const CREATE_VCPU: u8 = 9;
pub(crate) const PAUSE: u8 = 10;
pub(crate) const SINGLESTEP: u8 = 11;

const COMMON: usize = 544;
const REPLACEMENT_ROOM: usize = 256;

/// An event as the host sent it.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    pub ticket: Ticket,
    pub view: ViewId,
    pub registers: Registers,
}

/// What it takes to reply to an event.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub seq: u32,
    pub vcpu: VcpuId,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Unhook,
    Cr3 { old: u64, new: u64 },
    Breakpoint { at: Gpa, length: u8 },
    Violation(Violation),
    NewVcpu,
    Pause,
    Stepped,
}

/// How a vCPU leaves its event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// On from RIP. A CR3 write takes effect.
    Resume,
    /// The guest gets its int3.
    Reinject,
    /// KVM emulates the forbidden access, perhaps with our data.
    Emulate(Option<LoadData>),
}

impl Notice {
    pub(crate) fn decode(seq: u32, body: &[u8]) -> Result<Self> {
        let common = Fields::new(body, COMMON, "event")?;
        let size = usize::from(common.u16(0));
        let Some(rest) = body.get(size..).filter(|_| size >= COMMON) else {
            let whole = body.len();
            return Err(malformed(format!(
                "an event of {whole} bytes whose common part claims {size}"
            )));
        };
        let msrs = common.after(8 + registers::STATE);
        Ok(Self {
            ticket: Ticket {
                seq,
                vcpu: VcpuId(common.u16(2)),
                cause: Cause::decode(common.u8(4), rest)?,
            },
            view: ViewId(common.u16(10)),
            registers: registers::decode(common.after(8), msrs.u64(40), msrs.u64(64)),
        })
    }
}

impl Cause {
    fn decode(event: u8, part: &[u8]) -> Result<Self> {
        Ok(match event {
            UNHOOK => Self::Unhook,
            CR => {
                let fields = Fields::new(part, 24, "CR event")?;
                if fields.u16(0) != 3 {
                    let number = fields.u16(0);
                    return Err(malformed(format!("an unrequested event for CR{number}")));
                }
                Self::Cr3 {
                    old: fields.u64(8),
                    new: fields.u64(16),
                }
            }
            BREAKPOINT => {
                let fields = Fields::new(part, 16, "breakpoint event")?;
                Self::Breakpoint {
                    at: Gpa(fields.u64(0)),
                    length: fields.u8(8),
                }
            }
            PF => {
                let fields = Fields::new(part, 24, "page-fault event")?;
                let gva = Some(Gva(fields.u64(0))).filter(|gva| gva.0 != u64::MAX);
                let gpa = Gpa(fields.u64(8));
                Self::Violation(Violation {
                    gpa,
                    gva,
                    access: Rights::from_bits(fields.u8(16)) & Rights::ALL,
                    // KVMi does not say. Translation keeps an offset, so if the two differ the CPU
                    // was still on its way.
                    in_walk: gva.is_some_and(|gva| gva.offset() != gpa.offset()),
                })
            }
            CREATE_VCPU => Self::NewVcpu,
            PAUSE => Self::Pause,
            SINGLESTEP => Self::Stepped,
            _ => return Err(malformed(format!("an unrequested event of kind {event}"))),
        })
    }

    fn number(self) -> u8 {
        match self {
            Self::Unhook => UNHOOK,
            Self::Cr3 { .. } => CR,
            Self::Breakpoint { .. } => BREAKPOINT,
            Self::Violation(_) => PF,
            Self::NewVcpu => CREATE_VCPU,
            Self::Pause => PAUSE,
            Self::Stepped => SINGLESTEP,
        }
    }
}

impl Ticket {
    /// Appends the reply.
    pub(crate) fn encode_reply(&self, verdict: Verdict, output: &mut Vec<u8>) {
        // CONTINUE finishes what the event interrupted: it would deliver the int3, or carry out the
        // forbidden access.
        let trapped = matches!(self.cause, Cause::Breakpoint { .. } | Cause::Violation(_));
        let retry = trapped && verdict == Verdict::Resume;
        let action = u64::from(retry) | u64::from(self.cause.number()) << 8;
        wire::append(output, wire::EVENT_REPLY, self.seq, |output| {
            words(output, [self.vcpu.0.into(), action]);
            match self.cause {
                // The register gets what the reply says, so silence would zero it.
                Cause::Cr3 { new, .. } => words(output, [new]),
                Cause::Violation(_) => {
                    let end = output.len() + 16 + REPLACEMENT_ROOM;
                    if let Verdict::Emulate(Some(load)) = verdict {
                        words(output, [load.address.0, load.length.into()]);
                        output.extend(load.bytes);
                    }
                    output.resize(end, 0);
                }
                _ => {}
            }
        });
    }
}
