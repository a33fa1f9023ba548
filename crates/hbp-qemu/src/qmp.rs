//! QEMU's machine protocol: commands, and the events that end an attachment.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Instant;

use hbp_core::{Error, ErrorKind, GuestEnd, Result, printable};
use serde_json::{Value, json};

use crate::socket::{Socket, TIMEOUT};

const ADD_SOCKET: &str =
    "give QEMU a socket for hbp alone, with `-qmp unix:PATH,server=on,wait=off`";

pub(crate) struct Qmp {
    pub socket: Socket,
    pub events: Events,
}

/// What QEMU's events have said so far.
#[derive(Default)]
pub(crate) struct Events {
    pub end: Option<GuestEnd>,
    /// Whether the reset came while the guest was stopped, and so perhaps before a write of registers.
    pub reset_while_stopped: bool,
    pub migrating: bool,
    /// How often the guest has been resumed, by anybody.
    pub resumes: u64,
    stopped: bool,
}

impl Qmp {
    pub(crate) fn connect(path: &Path) -> Result<Self> {
        let shown = printable(path.as_os_str().as_encoded_bytes());
        let in_use = || {
            let cause = format!(
                "{shown} gave no greeting within {TIMEOUT:?}: it is in use by another client, or is silent"
            );
            Error::new(ErrorKind::Busy, cause).cure(ADD_SOCKET)
        };
        let not_qmp = |what: &str| {
            let cause = format!("{shown} is not a QMP socket: {what}");
            Error::new(ErrorKind::InvalidInput, cause).cure(ADD_SOCKET)
        };
        let deadline = Instant::now() + TIMEOUT;
        let mut socket = Socket::connect(path).map_err(|error| {
            let cause = format!("cannot connect to {shown}: {error}");
            match error.kind() {
                io::ErrorKind::WouldBlock => in_use(),
                io::ErrorKind::PermissionDenied => {
                    Error::new(ErrorKind::Host, cause).cure("run hbp as root, or as QEMU's user")
                }
                _ => Error::new(ErrorKind::NotFound, cause).cure(ADD_SOCKET),
            }
        })?;
        // Whatever else listens there is sent nothing.
        while !socket.received.contains(&b'\n')
            && socket.received.first().is_none_or(|&it| it == b'{')
        {
            socket
                .fill_by(deadline)
                .map_err(|error| match error.kind() {
                    ErrorKind::Busy => in_use(),
                    ErrorKind::GuestGone => not_qmp("it closed the connection"),
                    _ => not_qmp(error.cause()),
                })?;
        }
        let start = printable(&socket.received[..socket.received.len().min(60)]);
        let mut qmp = Self {
            socket,
            events: Events::default(),
        };
        if (qmp.next_message().ok().flatten()).is_none_or(|it| it.get("QMP").is_none()) {
            return Err(not_qmp(&format!("it sent `{start}`")));
        }
        qmp.call("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    pub(crate) fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.call_with(command, arguments, None)
    }

    /// Like [`call`](Self::call), and passes a descriptor to QEMU.
    pub(crate) fn call_with(
        &mut self,
        command: &str,
        arguments: Value,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments});
        self.socket.send(request.to_string().as_bytes(), fd)?;
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let Some(mut message) = self.next_message()? else {
                self.socket.fill_by(deadline)?;
                continue;
            };
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            } else if let Some(why) = message["error"]["desc"].as_str() {
                let cause = format!("QEMU refused `{command}`: {}", printable(why.as_bytes()));
                return Err(Error::new(ErrorKind::Host, cause));
            }
        }
    }

    /// The output of a command of the human monitor.
    pub(crate) fn monitor(&mut self, line: &str, vcpu: u16) -> Result<String> {
        let arguments = json!({"command-line": line, "cpu-index": vcpu});
        let output = self.call("human-monitor-command", arguments)?;
        Ok(output.as_str().unwrap_or_default().into())
    }

    /// The guest's run state, such as `running`, `paused` or `debug`.
    pub(crate) fn status(&mut self) -> Result<String> {
        let status = self.call("query-status", json!({}))?;
        Ok(status["status"].as_str().unwrap_or_default().into())
    }

    /// Takes note of the events that have arrived.
    pub(crate) fn drain(&mut self) -> Result<()> {
        loop {
            let more = self.socket.fill()?;
            while self.next_message()?.is_some() {}
            if !more {
                return Ok(());
            }
        }
    }

    fn next_message(&mut self) -> Result<Option<Value>> {
        let received = &mut self.socket.received;
        // Each hit causes these two, so they are not parsed.
        while let Some(end) = received.iter().position(|&byte| byte == b'\n') {
            let line = received[..end].trim_ascii_end();
            if line.ends_with(br#""event": "STOP"}"#) {
                self.events.stopped = true;
            } else if line.ends_with(br#""event": "RESUME"}"#) {
                self.events.resumed();
            } else {
                break;
            }
            received.drain(..=end);
        }
        let mut messages = serde_json::Deserializer::from_slice(received).into_iter::<Value>();
        let message = match messages.next() {
            Some(Ok(message)) => message,
            Some(Err(error)) if !error.is_eof() => {
                return Err(Error::new(
                    ErrorKind::Host,
                    format!("QEMU's answer is not JSON: {error}"),
                ));
            }
            _ => return Ok(None),
        };
        let rest = received[messages.byte_offset()..].trim_ascii_start().len();
        received.drain(..received.len() - rest);
        self.events.note(&message);
        Ok(Some(message))
    }
}

impl Events {
    fn resumed(&mut self) {
        self.stopped = false;
        self.resumes += 1;
    }

    fn note(&mut self, message: &Value) {
        match message["event"].as_str() {
            Some("STOP") => self.stopped = true,
            Some("RESUME") => self.resumed(),
            Some("SHUTDOWN") => self.end = Some(GuestEnd::Ended),
            Some("RESET") if self.end.is_none() => {
                (self.end, self.reset_while_stopped) = (Some(GuestEnd::Rebooted), self.stopped);
            }
            Some("MIGRATION") => self.migrating = true,
            _ => {}
        }
    }
}
