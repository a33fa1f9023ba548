//! `hbp list`

use std::io::{self, Write};
use std::time::SystemTime;

use clap::Args;
use serde_json::json;

use crate::failure::Outcome;
use crate::json::write_json;
use crate::options::Format;

#[derive(Args)]
pub(crate) struct Arguments {
    /// How records are written
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

pub(crate) fn run(arguments: &Arguments) -> Outcome {
    let (domains, mut out) = (hbp::domains()?, io::stdout().lock());
    if arguments.format == Format::Text {
        writeln!(
            out,
            "{:>5} {:>5} {:>8}  {:<10} NAME",
            "ID", "VCPUS", "MIB", "STATE"
        )?;
    }
    for domain in domains {
        let (id, vcpus, mib, state) = (
            domain.id,
            domain.vcpus,
            domain.memory >> 20,
            domain.state.to_string(),
        );
        match arguments.format {
            Format::Text => writeln!(
                out,
                "{id:>5} {vcpus:>5} {mib:>8}  {state:<10} {}",
                domain.name
            )?,
            Format::Json => {
                let body =
                    json!({"kind": "guest", "id": id, "vcpus": vcpus, "mib": mib, "state": state});
                write_json(&mut out, &domain.name, SystemTime::now(), &body)?;
            }
        }
    }
    Ok(())
}
