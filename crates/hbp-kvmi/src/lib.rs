//! hbp's transport for KVM-VMI: version 7 of the KVMi protocol, over a Unix socket.
//!
//! The monitor listens and QEMU connects. Sensors reach this crate through `hbp`, by attaching to
//! `kvmi:SOCKET`. It has been tested against a model of the host, never against a real one.
//!
//! ```no_run
//! use hbp_core::{Transport, VcpuId};
//! use hbp_kvmi::{Kvmi, Options};
//!
//! let mut guest = Kvmi::listen("/run/kvmi/web01.sock".as_ref(), &Options::default())?;
//! println!("vCPU 0 is at {}", guest.registers(VcpuId(0))?.ip());
//! # Ok::<(), hbp_core::Error>(())
//! ```
#![forbid(unsafe_code)]

mod command;
mod diagnose;
mod event;
mod fate;
mod greeting;
mod link;
mod memory;
mod options;
mod probe;
mod registers;
mod socket;
#[cfg(test)]
mod tests;
mod transport;
mod vcpus;
mod views;
mod wait;
mod wire;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hbp_core::{Capabilities, Error, ErrorKind, Gfn, GuestInfo, Monitoring, Result};
use rustix::event::{EventfdFlags, eventfd};

pub use diagnose::diagnose;
use fate::Lookout;
use greeting::Greeting;
use link::Link;
pub use options::Options;
use probe::Host;
use socket::{Socket, shown};
use vcpus::Vcpus;

/// A guest that has connected. Its name is `kvmi:SOCKET`.
///
/// Between an event and its reply, changes to the guest are queued, and leave with the reply in one
/// write. A read sends them first, so it sees them.
///
/// When QEMU asks the monitor to leave, or adds a vCPU, `next_event` fails once with
/// [`ErrorKind::Detached`]. The connection still works: clean up and drop it, which lets QEMU go on.
pub struct Kvmi {
    info: GuestInfo,
    host: Host,
    link: Link,
    vcpus: Vcpus,
    seen: memory::Seen,
    /// The caller has just been given an event, so a reply is about to follow.
    replying: bool,
    monitoring: Monitoring,
    end_of_spares: Gfn,
    wake: Arc<OwnedFd>,
    spin: Duration,
}

impl Kvmi {
    /// Creates `socket`, private to its owner, and waits for QEMU to connect to it. A dead monitor's
    /// socket is replaced. Under root, the socket goes to the owner of its directory.
    pub fn listen(socket: &Path, options: &Options) -> Result<Self> {
        let name = format!("kvmi:{}", shown(socket));
        let listener = Socket::bind(socket)?;
        let Some((stream, greeting)) = Greeting::of_next_caller(&listener, options)? else {
            return Err(nobody_came(socket, options.wait));
        };
        greeting::answer(&stream, &options.cookie_hash);
        let mut link = Link::new(stream, options.patience);
        let host = Host::probe(&mut link)?;
        if options.views {
            host.require_views()?;
        }
        let mut capabilities = Capabilities::KVMI;
        capabilities.views = options.views;
        let info = GuestInfo::new(name.clone(), greeting.boot(), host.vcpus, capabilities);
        link.lookout = Some(Lookout {
            socket: listener,
            name,
            greeting,
            options: options.clone(),
        });
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            info,
            vcpus: Vcpus::new(host.vcpus),
            host,
            link,
            seen: memory::Seen::default(),
            replying: false,
            monitoring: Monitoring::Off,
            end_of_spares: Gfn(0),
            wake: Arc::new(wake.map_err(io::Error::from)?),
            spin: Duration::ZERO,
        })
    }
}

impl fmt::Debug for Kvmi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kvmi").field(&self.info).finish()
    }
}

fn nobody_came(socket: &Path, waited: Duration) -> Error {
    let socket = shown(socket);
    let cause = format!("no guest connected to {socket} within {waited:?}");
    Error::new(ErrorKind::NotFound, cause).cure(format!(
        "start QEMU with `-chardev socket,path={socket},id=c0,reconnect=1 -object \
         introspection,id=kvmi,chardev=c0`, as the user who owns the socket's directory"
    ))
}
