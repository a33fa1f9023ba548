//! Declared captures: what to keep of each hit is said beforehand, so the hypervisor can do it.

mod layout;

use std::sync::Arc;
use std::time::SystemTime;

use hbp_core::{Error, ErrorKind, Gva, Registers, Result, VcpuId, printable};
use hbp_os::inspect::Datum;
use hbp_os::{Convention, Process};

pub(crate) use layout::Layout;

/// The most arguments that can be declared, and the most bytes from behind one.
const MAX_ARGUMENTS: usize = 16;
pub(crate) const MAX_BYTES: usize = 4096;

/// What [`record`](crate::Builder::record) keeps of each hit, besides the registers and the time.
///
/// Arguments are counted from zero, and the first 16 can be named.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> hbp::Result<()> {
/// # let guest = hbp::attach("sim:").await?;
/// let fields = hbp::Fields::new().process().string(1);
/// let mut opens = guest.breakpoint("do_sys_openat2").record(fields).await?;
/// let open = opens.next().await.unwrap()?;
/// println!("{} opens {}", open.process()?.name, open.string(1)?);
/// # guest.detach().await }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Fields {
    process: bool,
    typed: bool,
    arguments: usize,
    behind: Vec<(usize, Extent)>,
    values: Vec<Arc<str>>,
}

/// How much to copy from behind a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Extent {
    String,
    Bytes(usize),
}

impl Fields {
    /// The registers and the time alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the thread and its process.
    pub fn process(mut self) -> Self {
        self.process = true;
        self
    }

    /// Adds those of the first `count` arguments that lie on the stack.
    pub fn arguments(mut self, count: usize) -> Self {
        self.arguments = self.arguments.max(count);
        self
    }

    /// Adds the text that an argument points to, up to its NUL or 4,096 bytes.
    pub fn string(self, argument: usize) -> Self {
        self.behind(argument, Extent::String)
    }

    /// Adds `length` bytes, at most 4,096, from where an argument points.
    pub fn bytes(self, argument: usize, length: usize) -> Self {
        self.behind(argument, Extent::Bytes(length))
    }

    /// For each target whose [`Signature`](crate::Signature) is known, adds all its arguments, and
    /// the text of those that are strings.
    pub fn typed_arguments(mut self) -> Self {
        self.typed = true;
        self
    }

    /// Adds the value of an expression. Values are numbered from 0, in the order in which they are added.
    pub fn value(mut self, expression: impl AsRef<str>) -> Self {
        self.values.push(expression.as_ref().into());
        self
    }

    pub(crate) fn values(&self) -> &[Arc<str>] {
        &self.values
    }

    /// The last that is said of an argument counts.
    fn behind(mut self, argument: usize, extent: Extent) -> Self {
        self.behind.retain(|&(other, _)| other != argument);
        self.behind.push((argument, extent));
        self.arguments(argument.saturating_add(1))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let refuse = |cause: String| {
            Err(Error::new(ErrorKind::InvalidInput, cause).cure("declare less, or use `capture`"))
        };
        if self.arguments > MAX_ARGUMENTS {
            return refuse(format!(
                "only the first {MAX_ARGUMENTS} arguments can be recorded"
            ));
        }
        for &(_, extent) in &self.behind {
            if let Extent::Bytes(length) = extent
                && !(1..=MAX_BYTES).contains(&length)
            {
                return refuse(format!(
                    "from 1 to {MAX_BYTES} bytes can be recorded behind an argument, not {length}"
                ));
            }
        }
        Ok(())
    }
}

/// The declared [`Fields`] of one hit. It is the same whether a stub, the hypervisor or hbp took it.
#[derive(Clone, Debug)]
pub struct Recorded(pub(crate) Box<Contents>);

/// It is boxed, since a record is moved a dozen times on its way to a sensor.
#[derive(Clone, Debug)]
pub(crate) struct Contents {
    pub(crate) vcpu: VcpuId,
    pub(crate) target: Arc<str>,
    pub(crate) time: SystemTime,
    pub(crate) registers: Registers,
    pub(crate) convention: Convention,
    /// The declared arguments that no register carries.
    pub(crate) stack: Vec<Result<u64>>,
    pub(crate) process: Option<Result<Process>>,
    pub(crate) behind: Vec<(usize, Result<Vec<u8>>)>,
    pub(crate) values: Vec<Result<Datum>>,
}

impl Recorded {
    pub(crate) fn heap_bytes(&self) -> usize {
        let copies = self
            .0
            .behind
            .iter()
            .filter_map(|(_, bytes)| bytes.as_ref().ok());
        let values = self.0.values.iter().flatten().map(Datum::heap_bytes);
        size_of::<Contents>() + copies.map(Vec::capacity).chain(values).sum::<usize>()
    }

    /// The vCPU that made the hit.
    pub fn vcpu(&self) -> VcpuId {
        self.0.vcpu
    }

    /// The target as it was written; of a glob, the symbol that it matched.
    pub fn target(&self) -> &str {
        &self.0.target
    }

    /// The address of the trapped instruction.
    pub fn address(&self) -> Gva {
        self.0.registers.ip()
    }

    /// When the hit was made, by this machine's clock.
    pub fn time(&self) -> SystemTime {
        self.0.time
    }

    /// The general registers, RIP, RFLAGS, CR3 and the privilege level. The others are zero.
    pub fn registers(&self) -> &Registers {
        &self.0.registers
    }

    /// An integer or pointer argument. One on the stack is zero unless it was declared and read.
    pub fn arg(&self, index: usize) -> u64 {
        self.try_arg(index).unwrap_or(0)
    }

    /// Like [`arg`](Self::arg), with an error in place of its zero.
    pub fn try_arg(&self, index: usize) -> Result<u64> {
        let registers = self.0.convention.registers();
        match registers.get(index) {
            Some(&number) => Ok(self.0.registers.general(number)),
            None => self
                .0
                .stack
                .get(index - registers.len())
                .cloned()
                .unwrap_or_else(|| Err(undeclared("that argument"))),
        }
    }

    /// The thread that made the hit, and its process.
    pub fn process(&self) -> Result<&Process> {
        let process = self
            .0
            .process
            .as_ref()
            .ok_or_else(|| undeclared("the process"))?;
        process.as_ref().map_err(Error::clone)
    }

    /// What an argument pointed to, as it was. A string's NUL is left out.
    pub fn bytes(&self, argument: usize) -> Result<&[u8]> {
        let found = self.0.behind.iter().find(|(index, _)| *index == argument);
        let (_, bytes) = found.ok_or_else(|| undeclared("what that argument points to"))?;
        bytes.as_deref().map_err(Error::clone)
    }

    /// The declared [values](Fields::value), each of which may be an error.
    pub fn values(&self) -> &[Result<Datum>] {
        &self.0.values
    }

    /// An argument's [`bytes`](Self::bytes), made [`printable`].
    pub fn string(&self, argument: usize) -> Result<String> {
        self.bytes(argument).map(printable)
    }
}

fn undeclared(what: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("{what} was not recorded"))
        .cure("declare it in the `Fields`")
}
