//! A connection to a QEMU, as a manager of guests has one.

use std::io::{BufRead, BufReader, Lines, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::must;

const TIMEOUT: Duration = Duration::from_secs(300);

/// A client of a QMP socket. Nobody else can use the socket until it is dropped.
pub struct Qmp {
    socket: UnixStream,
    lines: Lines<BufReader<UnixStream>>,
}

impl Qmp {
    pub(crate) fn connect(path: &Path) -> Result<Self> {
        let socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let lines = BufReader::new(socket.try_clone()?).lines();
        let mut qmp = Self { socket, lines };
        qmp.try_call("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    /// Runs a command, and returns its result.
    #[track_caller]
    pub fn call(&mut self, command: &str, arguments: Value) -> Value {
        must(self.try_call(command, arguments))
    }

    pub(crate) fn try_call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments, "id": 1});
        self.socket.write_all(request.to_string().as_bytes())?;
        for line in &mut self.lines {
            let mut answer: Value = serde_json::from_str(&line?)?;
            if answer["id"] == 1 {
                ensure!(answer["error"].is_null(), "`{command}` failed: {answer}");
                return Ok(answer["return"].take());
            }
        }
        bail!("QEMU has exited")
    }
}
