//! `hbp trace`

use std::collections::HashMap;
use std::sync::Arc;

use clap::Args;
use hbp::{Builder, Family, Hit, Signature, Target};

use crate::failure::Outcome;
use crate::options::{Mechanism, Running, Scope, Subject};
use crate::record::{Body, Record, Site};
use crate::session;
use crate::values::{Hex, Parameters, Value};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    subject: Subject,
    /// symbol, 'glob*', symbol+0x10, module!symbol, FILE:symbol, 0xVIRTUAL or phys:0xPHYSICAL
    #[arg(value_name = "TARGET", required = true, help_heading = None::<&str>)]
    targets: Vec<Target>,
    /// Report each call's return too
    #[arg(long)]
    returns: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    mechanism: Mechanism,
    #[command(flatten)]
    running: Running,
}

pub(crate) async fn run(arguments: &Arguments) -> Outcome {
    session::run(&arguments.subject, &arguments.running, async |guest| {
        let (first, others) = (&arguments.targets[0], &arguments.targets[1..]);
        let builder = others
            .iter()
            .cloned()
            .fold(guest.breakpoint(first.clone()), Builder::and);
        let builder = arguments
            .mechanism
            .apply(arguments.scope.apply(arguments.running.apply(builder)))?;
        let kernel = guest.kernel().await.ok();
        // The kernel's types are read at first use, which must not be while a vCPU waits.
        kernel
            .iter()
            .for_each(|kernel| drop(kernel.signature(&first.to_string())));
        let mut tracer = Tracer {
            signatures: HashMap::new(),
            in_registers: if kernel.is_some_and(|kernel| kernel.family() == Family::Windows) {
                4
            } else {
                6
            },
        };
        let builder = if arguments.returns {
            builder.returns()
        } else {
            builder
        };
        builder
            .capture(move |hit| Ok(Record::from(tracer.describe(hit))))
            .await
    })
    .await
}

struct Tracer {
    signatures: HashMap<String, Option<Arc<Signature>>>,
    /// How many arguments to show of a function whose type is not known.
    in_registers: usize,
}

impl Tracer {
    fn describe(&mut self, hit: &Hit<'_>) -> Body {
        let (site, signature) = (Site::of(hit), self.signature(hit));
        let value = |kind, raw| Value::of(kind, raw, || hit.read_c_string(raw));
        if let Some((call, result)) = hit.call().zip(hit.return_value()) {
            let typed = signature
                .and_then(|signature| signature.result)
                .map(|kind| value(kind, result));
            return Body::Return {
                site,
                call,
                result: Hex(result),
                typed,
            };
        }
        let count = signature
            .as_ref()
            .map_or(self.in_registers, |signature| signature.parameters.len());
        let args: Vec<_> = (0..count).map(|index| Hex(hit.arg(index))).collect();
        let params = signature.map(|signature| Parameters {
            values: signature
                .parameters
                .iter()
                .zip(&args)
                .map(|(parameter, raw)| value(parameter.kind, raw.0))
                .collect(),
            signature,
        });
        Body::Hit {
            site,
            args,
            params,
            call: hit.call(),
        }
    }

    fn signature(&mut self, hit: &Hit<'_>) -> Option<Arc<Signature>> {
        if let Some(known) = self.signatures.get(hit.target()) {
            return known.clone();
        }
        let signature = hit
            .kernel()
            .ok()
            .and_then(|kernel| kernel.signature(hit.target()))
            .map(Arc::new);
        self.signatures
            .insert(hit.target().into(), signature.clone());
        signature
    }
}
