//! What the commands that only read have in common.

use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};
use std::time::SystemTime;

use clap::Args;
use hbp::{Finding, Guest, Inspector, Verdict};
use serde_json::{Value, json};

use crate::failure::{FAILED, Failure, Outcome};
use crate::json::write_json;
use crate::options::{Format, GuestOptions};

#[derive(Args)]
pub(crate) struct ReadOptions {
    #[command(flatten)]
    guest_options: GuestOptions,
    /// How records are written
    #[arg(long, value_enum, default_value_t = Format::Text, help_heading = None::<&str>)]
    format: Format,
}

impl ReadOptions {
    /// Asks a question, beside any monitor, and gives the place for its answer.
    pub(crate) async fn ask<T>(
        &self,
        question: impl AsyncFnOnce(&Guest) -> hbp::Result<T>,
    ) -> Result<(T, Listing), Failure> {
        let guest = self
            .guest_options
            .attach()?
            .read_only()
            .find_kernel(false)
            .await?;
        let (answer, name) = (question(&guest).await?, guest.info().name);
        guest.detach().await?;
        Ok((answer, Listing::new(self.format, name)))
    }

    pub(crate) async fn inspect<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Inspector<'_>) -> hbp::Result<T> + Send + 'static,
    ) -> Result<(T, Listing), Failure> {
        self.ask(async |guest| guest.inspect(work).await).await
    }
}

/// Rows on standard output, as text or as JSON.
pub(crate) struct Listing {
    out: BufWriter<Stdout>,
    format: Format,
    guest: String,
}

impl Listing {
    pub(crate) fn new(format: Format, guest: String) -> Self {
        Self {
            out: BufWriter::new(io::stdout()),
            format,
            guest,
        }
    }

    /// A line that only text has.
    pub(crate) fn heading(&mut self, text: impl Display) -> io::Result<()> {
        match self.format {
            Format::Text => writeln!(self.out, "{text}"),
            Format::Json => Ok(()),
        }
    }

    pub(crate) fn row(
        &mut self,
        text: impl Display,
        json: impl FnOnce() -> Value,
    ) -> io::Result<()> {
        match self.format {
            Format::Text => writeln!(self.out, "{text}"),
            Format::Json => write_json(&mut self.out, &self.guest, SystemTime::now(), &json()),
        }
    }

    pub(crate) fn finish(mut self) -> Outcome {
        Ok(self.out.flush()?)
    }

    /// Writes them all, and fails if one is a fault.
    pub(crate) fn findings(mut self, findings: &[Finding]) -> Outcome {
        for Finding {
            verdict,
            check,
            cause,
            cure,
            ..
        } in findings
        {
            self.row(format_args!("{verdict:<8} {check}: {cause}"), || {
                json!({"kind": "finding", "verdict": verdict.to_string(), "check": check, "cause": cause, "cure": cure})
            })?;
            if let Some(cure) = cure {
                self.heading(format_args!("{:8} cure: {cure}", ""))?;
            }
        }
        self.finish()?;
        if findings.iter().any(|found| found.verdict == Verdict::Fault) {
            return Err(Failure::silent(FAILED));
        }
        Ok(())
    }
}
