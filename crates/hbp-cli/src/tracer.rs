//! A function's hit or return as a record.

use std::sync::Arc;

use hbp::{Family, Guest, Hit, Kernel, Recorded, Result, Signature, Target, TypeKind};
use rustc_hash::FxHashMap;

use crate::nesting::Nesting;
use crate::printed::Printed;
use crate::record::{self, Body, Record, Site};
use crate::values::{Hex, Parameters, Value};

pub(crate) struct Tracer {
    kernel: Option<Kernel>,
    signatures: FxHashMap<String, Option<Arc<Signature>>>,
    nesting: Nesting,
}

impl Tracer {
    pub(crate) async fn new(first: &Target, guest: &Guest) -> Self {
        let kernel = guest.kernel().await.ok();
        // The kernel's types are read at first use, which must not be while a vCPU waits.
        _ = (kernel.as_ref()).map(|kernel| kernel.signature(&first.to_string()));
        Self {
            kernel,
            signatures: FxHashMap::default(),
            nesting: Nesting::default(),
        }
    }

    /// A return that `is_lone` has no record of its entry, and so shows the arguments itself.
    pub(crate) fn describe(&mut self, hit: &Hit<'_>, printed: Printed, is_lone: bool) -> Body {
        let mut site = Site::of(hit);
        site.depth = match (site.who.tid, hit.call().filter(|_| hit.is_return())) {
            (Some(thread), Some(call)) => self.nesting.leave(thread, call),
            (Some(thread), None) => self.nesting.enter(thread, hit.call(), hit.registers().rsp),
            (None, _) => 0,
        };
        let text = |index| hit.read_c_string(hit.arg(index));
        let mut arguments = || self.arguments(hit.target(), |index| hit.arg(index), text);
        let Some((call, result)) = hit.call().zip(hit.return_value()) else {
            return Body::Hit {
                site,
                arguments: arguments(),
                call: hit.call(),
                printed,
            };
        };
        let arguments = is_lone.then(arguments);
        let signature = self.signature(hit.target());
        let kind = signature.as_ref().and_then(|it| it.result);
        Body::Return {
            site,
            call,
            result: Hex(result),
            typed: kind.map(|kind| Value::of(kind, result, || hit.read_c_string(result))),
            is_void: signature.is_some_and(|it| it.result_type.kind() == TypeKind::Void),
            error: hit
                .errno()
                .ok()
                .flatten()
                .filter(|&number| number != 0)
                .map(error_name),
            arguments,
            printed,
        }
    }

    pub(crate) fn describe_recorded(&mut self, hit: &Recorded, printed: Printed) -> Record {
        Record {
            time: hit.time(),
            body: Body::Hit {
                site: Site::of_recorded(hit),
                arguments: self.arguments(
                    hit.target(),
                    |index| hit.arg(index),
                    |index| hit.string(index),
                ),
                call: None,
                printed,
            },
        }
    }

    fn arguments(
        &mut self,
        target: &str,
        arg: impl Fn(usize) -> u64,
        text: impl Fn(usize) -> Result<String>,
    ) -> record::Arguments {
        let signature = self.signature(target);
        // Of a function whose type is not known, show the arguments that registers carry.
        let count = match (&signature, self.kernel.as_ref().map(Kernel::family)) {
            (Some(signature), _) => signature.parameters.len(),
            (None, Some(Family::Windows)) => 4,
            (None, _) => 6,
        };
        let args: Vec<_> = (0..count).map(|index| Hex(arg(index))).collect();
        let params = signature.map(|signature| Parameters {
            values: (signature.parameters.iter().enumerate())
                .map(|(index, parameter)| Value::of(parameter.kind, args[index].0, || text(index)))
                .collect(),
            signature,
        });
        record::Arguments { args, params }
    }

    fn signature(&mut self, target: &str) -> Option<Arc<Signature>> {
        if let Some(known) = self.signatures.get(target) {
            return known.clone();
        }
        let signature = self
            .kernel
            .as_ref()
            .and_then(|kernel| kernel.signature(target))
            .map(Arc::new);
        self.signatures.insert(target.into(), signature.clone());
        signature
    }
}

fn error_name(number: i32) -> String {
    let found = hbp::error_numbers().find(|error| error.0 == i64::from(number));
    found.map_or_else(|| format!("errno {number}"), |error| error.1.into())
}
