//! A host that says exactly what a test tells it to.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use hbp_core::Result;

use super::structs::{embed, make, message, number};
use crate::command::Command;
use crate::{Kvmi, Options};

pub(super) const BRIEFLY: Duration = Duration::from_millis(100);

pub(super) struct Host(pub UnixStream);

pub(super) struct Request {
    pub id: u64,
    pub seq: u64,
    pub body: Vec<u8>,
}

pub(super) fn hello(name: &[u8], started: u64) -> Vec<u8> {
    let kind = "kvmi_qemu2introspector";
    let fields = [
        ("struct_size", number(kind)),
        ("uuid", 0xab),
        ("start_time", started),
    ];
    let mut hello = make(kind, &fields);
    embed(&mut hello, kind, "name", name);
    hello
}

pub(super) fn answer(to: &Request, status: i32, data: Vec<u8>) -> Vec<u8> {
    let status = make("kvmi_error_code", &[("err", status as u64)]);
    message(to.id, to.seq, &[status, data])
}

impl Host {
    pub(super) fn connect(socket: &Path) -> Self {
        for _ in 0..5000 {
            if let Ok(stream) = UnixStream::connect(socket) {
                stream
                    .set_read_timeout(Some(Duration::from_secs(10)))
                    .unwrap();
                return Self(stream);
            }
            thread::sleep(Duration::from_millis(1));
        }
        panic!("nobody listens");
    }

    pub(super) fn send(&mut self, bytes: &[u8]) {
        // The monitor may have hung up on something earlier.
        let _ = self.0.write_all(bytes);
    }

    /// Returns the monitor's half.
    pub(super) fn greet(&mut self) -> [u8; 24] {
        self.send(&hello(b"web01", 1000));
        let mut answer = [0; 24];
        self.0.read_exact(&mut answer).unwrap();
        answer
    }

    pub(super) fn request(&mut self) -> Option<Request> {
        let mut header = [0; 8];
        self.0.read_exact(&mut header).ok()?;
        let header = u64::from_le_bytes(header);
        let mut body = vec![0; usize::from((header >> 16) as u16)];
        self.0.read_exact(&mut body).ok()?;
        Some(Request {
            id: header & 0xffff,
            seq: header >> 32,
            body,
        })
    }

    /// Answers as a host with two vCPUs, except where `instead` has something else to send.
    pub(super) fn answer_probe(&mut self, mut instead: impl FnMut(&Request) -> Option<Vec<u8>>) {
        while let Some(request) = self.request() {
            let data = match request.id {
                2 => make(
                    "kvmi_get_version_reply",
                    &[("version", 1), ("features.eptp", 1)],
                ),
                5 => make("kvmi_get_guest_info_reply", &[("vcpu_count", 2)]),
                _ => Vec::new(),
            };
            self.send(&instead(&request).unwrap_or_else(|| answer(&request, 0, data)));
            // The probe ends by asking about CHANGE_GFN.
            if request.id == 3 && request.body[0] == 60 {
                return;
            }
        }
    }

    /// Waits until the monitor hangs up.
    pub(super) fn linger(&mut self) {
        while self.request().is_some() {}
    }
}

/// Runs `monitor` against `script`.
pub(super) fn meet<T>(
    script: impl FnOnce(Host, &Path) + Send,
    monitor: impl FnOnce(&Path) -> T,
) -> T {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("guest.sock");
    thread::scope(|scope| {
        scope.spawn(|| script(Host::connect(&socket), &socket));
        monitor(&socket)
    })
}

/// Runs `monitor` against `script` once the guest has connected.
pub(super) fn converse<T>(
    script: impl FnOnce(Host, &Path) + Send,
    monitor: impl FnOnce(&mut Kvmi) -> Result<T>,
) -> Result<T> {
    let script = |mut host: Host, socket: &Path| {
        host.greet();
        host.answer_probe(|_| None);
        script(host, socket);
    };
    meet(script, |socket| {
        monitor(&mut Kvmi::listen(socket, &Options::default())?)
    })
}

/// Queues a command that needs no answer, to tell a script that the probe is over.
pub(super) fn cue(guest: &mut Kvmi) {
    guest.link.ask(Command::GetVersion);
}
