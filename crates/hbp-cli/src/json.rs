//! Records as JSON Lines.

use std::io::{self, Write};
use std::time::SystemTime;

use serde::Serialize;
use serde_json::to_writer;

use crate::record::{Arguments, Body, Site};
use crate::values::{AsString, Hex};

/// Writes one line: `body`'s fields, `guest` and `time`.
pub(crate) fn write_json(
    out: &mut impl Write,
    guest: &str,
    time: SystemTime,
    body: &impl Serialize,
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a, B> {
        #[serde(flatten)]
        body: &'a B,
        guest: &'a str,
        time: AsString<humantime::Rfc3339Timestamp>,
    }
    let time = AsString(humantime::format_rfc3339_micros(time));
    to_writer(&mut *out, &Line { body, guest, time })?;
    out.write_all(b"\n")
}

/// Like [`write_json`]. Plain hits come by the million, and serde would spend most of their cost on looking
/// for characters to escape in keys and digits.
pub(crate) fn write_record(
    out: &mut Vec<u8>,
    guest: &str,
    time: SystemTime,
    body: &Body,
) -> io::Result<()> {
    match body {
        Body::Hit {
            site,
            arguments,
            call: None,
            printed,
        } if printed.is_empty() => {
            write_hit(out, site, arguments)?;
            field(out, r#","guest":"#, guest)?;
            writeln!(
                out,
                r#","time":"{}"}}"#,
                humantime::format_rfc3339_micros(time)
            )
        }
        _ => write_json(out, guest, time, body),
    }
}

fn write_hit(out: &mut Vec<u8>, site: &Site, arguments: &Arguments) -> io::Result<()> {
    field(out, r#"{"kind":"hit","vcpu":"#, &site.vcpu)?;
    field(out, r#","target":"#, &site.target)?;
    out.extend_from_slice(br#","address":"#);
    hex(out, site.address);
    field(out, r#","pid":"#, &site.who.pid)?;
    field(out, r#","tid":"#, &site.who.tid)?;
    field(out, r#","ppid":"#, &site.who.ppid)?;
    field(out, r#","uid":"#, &site.who.uid)?;
    field(out, r#","process":"#, &site.who.process)?;
    out.extend_from_slice(br#","args":["#);
    for (index, &argument) in arguments.args.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        hex(out, argument);
    }
    out.push(b']');
    (arguments.params.iter()).try_for_each(|params| field(out, r#","params":"#, params))
}

#[inline(always)]
fn field(out: &mut Vec<u8>, key: &str, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    out.extend_from_slice(key.as_bytes());
    Ok(to_writer(out, value)?)
}

fn hex(out: &mut Vec<u8>, value: Hex) {
    out.push(b'"');
    out.extend_from_slice(value.format(&mut [0; _]));
    out.push(b'"');
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::printed::Printed;
    use crate::record::ProcessInfo;
    use crate::values::{Parameters, Value};

    #[tokio::test]
    async fn a_plain_hit_reads_as_serde_would_write_it() {
        let guest = hbp::attach("sim:").await.unwrap();
        let params = Parameters {
            signature: Arc::new(guest.kernel().await.unwrap().signature("vfs_read").unwrap()),
            values: vec![Value::Pointer(8), Value::Text("\"\\".into())],
        };
        let known = ProcessInfo {
            pid: Some(1),
            tid: Some(2),
            ppid: Some(3),
            uid: Some(4),
            process: Some("a\"b\\x0a".into()),
        };
        let typed = Arguments {
            args: vec![Hex(0), Hex(u64::MAX)],
            params: Some(params),
        };
        for (who, arguments) in [Default::default(), (known, typed)] {
            let site = Site {
                vcpu: 7,
                target: "operator\"\"".into(),
                address: Hex(0xabc),
                who,
                depth: 1,
            };
            let hit = Body::Hit {
                site,
                arguments,
                call: None,
                printed: Printed::default(),
            };
            let (mut ours, mut serdes, time) = (Vec::new(), Vec::new(), SystemTime::now());
            write_record(&mut ours, "web\"01", time, &hit).unwrap();
            write_json(&mut serdes, "web\"01", time, &hit).unwrap();
            assert_eq!(String::from_utf8(ours), String::from_utf8(serdes));
        }
        guest.detach().await.unwrap();
    }
}
