//! `hbp report`

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use crate::failure::{FAILED, Failure, Outcome};

#[derive(Args)]
pub(crate) struct Arguments {
    /// Folders from `hbp bench` or the original bpbench, or folders of them
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Where the page goes
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
}

pub(crate) fn run(arguments: &Arguments) -> Outcome {
    let (results, out) = (
        hbp_bench::read(&arguments.folders)?,
        arguments.out.display(),
    );
    std::fs::write(&arguments.out, hbp_bench::html(&results)).map_err(|error| {
        Failure::new(
            FAILED,
            format!("cannot write {out}: {error}; name another file with --out"),
        )
    })?;
    io::stdout().write_all(hbp_bench::table(&results).as_bytes())?;
    let _ = writeln!(io::stderr(), "hbp: wrote {out}");
    Ok(())
}
