//! The host's side of dom0's shell.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};

use anyhow::Result;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// While it lives, every key goes to dom0, Ctrl-C included.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Standard input, and at its end a command that ends the shell.
pub(crate) fn keys() -> Receiver<Vec<u8>> {
    let (sender, keys) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = [0; 1024];
        while let Ok(read @ 1..) = io::stdin().read(&mut buffer) {
            _ = sender.send(buffer[..read].to_vec());
        }
        _ = sender.send(b"\nexit\n".to_vec());
    });
    keys
}
