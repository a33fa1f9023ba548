//! A second process to switch to, since threads of one process share their CR3.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};

/// Makes the program a partner.
pub(crate) const ARGUMENT: &str = "--partner";

const ROUNDS: u32 = 10_000;

/// Arithmetic that cannot be skipped: xorshift, many times over.
pub(crate) fn compute(seed: u64) -> u64 {
    (0..ROUNDS).fold(black_box(seed) | 1, |mut value, _| {
        value ^= value << 13;
        value ^= value >> 7;
        value ^ value << 17
    })
}

/// Answers each number on standard input with its `compute`, until the input ends.
pub(crate) fn serve() -> io::Result<()> {
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    let mut seed = [0; 8];
    while input.read_exact(&mut seed).is_ok() {
        output.write_all(&compute(u64::from_le_bytes(seed)).to_le_bytes())?;
        output.flush()?;
    }
    Ok(())
}

pub(crate) struct Partner(Child);

impl Partner {
    /// Returns once the partner answers, so that no sample includes its start.
    pub(crate) fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(ARGUMENT);
        let mut partner = Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?,
        );
        partner.compute(0)?;
        Ok(partner)
    }

    pub(crate) fn compute(&mut self, seed: u64) -> io::Result<u64> {
        let (Some(input), Some(output)) = (&mut self.0.stdin, &mut self.0.stdout) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let mut answer = [0; 8];
        input.write_all(&seed.to_le_bytes())?;
        output.read_exact(&mut answer)?;
        Ok(u64::from_le_bytes(answer))
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        // Waiting closes its input first, which ends it.
        let _ = self.0.wait();
    }
}
