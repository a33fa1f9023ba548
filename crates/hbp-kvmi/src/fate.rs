//! Finding out why a connection closed. KVMi does not say, but QEMU's next handshake does.

use hbp_core::{Error, ErrorKind};

use crate::Options;
use crate::greeting::Greeting;
use crate::socket::Socket;

pub(crate) struct Fate {
    pub socket: Socket,
    pub name: String,
    pub greeting: Greeting,
    pub options: Options,
}

impl Fate {
    /// Waits until QEMU connects again, or has had the time to.
    pub(crate) fn learn(self) -> Error {
        let name = &self.name;
        let gone = |what: &str| Error::new(ErrorKind::GuestGone, format!("{name} {what}"));
        let recover = format!("`hbp recover {name}` removes the breakpoints left in it");
        match Greeting::of_next_caller(&self.socket, &self.options) {
            Ok(Some((_, next))) if next == self.greeting => {
                gone("dropped its connection, and still runs").cure(recover)
            }
            Ok(Some((_, next))) if next.is_same_guest(&self.greeting) => gone("rebooted"),
            _ => gone("was shut down, or dropped its connection")
                .cure(format!("if it still runs, {recover}")),
        }
    }
}
