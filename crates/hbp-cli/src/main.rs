//! The `hbp` command: arguments in, records out.

mod aggregate;
mod arguments;
mod backlog;
mod commands;
mod count;
mod event;
mod failure;
mod json;
mod listing;
mod nesting;
mod options;
mod output;
mod printed;
mod record;
mod screen;
mod session;
mod summary;
mod syscall;
mod text;
mod tracer;
mod values;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use arguments::Arguments;
use failure::Failure;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let done = runtime
        .map_err(Failure::from)
        .and_then(|runtime| runtime.block_on(commands::run(arguments.command)));
    let Err(failure) = done else {
        return ExitCode::SUCCESS;
    };
    if let Some(message) = &failure.message {
        let _ = writeln!(std::io::stderr(), "hbp: {message}");
    }
    failure.status.into()
}
