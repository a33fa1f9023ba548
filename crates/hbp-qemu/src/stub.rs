//! QEMU's gdb stub: adding it, talking to it, and taking it away.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::Instant;

use hbp_core::{Error, ErrorKind, Gpa, Gva, Result, VcpuId, printable};
use serde_json::json;

use crate::qmp::Qmp;
use crate::socket::{Socket, TIMEOUT};

/// The name of our character device begins so. The rest describes the stub that it has replaced, so
/// that a recovery can put that back.
const DEVICE: &str = "hbp-gdb-";
/// QEMU handles up to 4,096 bytes at once, with no command of anybody else's in between.
const MAX_BATCH: usize = 4000;
/// Any byte stops a guest that runs, but only `\x03` gets a stop reply and ends a step. QEMU ignores it while an answer
/// is unacknowledged, so it comes again after a `+`.
const INTERRUPT: &[u8] = b"\x03+\x03";

/// Who has the stub.
pub(crate) enum Owner {
    /// There is none, or it is the user's and no debugger is connected. This starts it again.
    Nobody(Option<String>),
    /// A debugger or a living monitor.
    Client,
    /// A monitor that has died, with the name of its device.
    Dead(String),
}

pub(crate) fn owner(qmp: &mut Qmp) -> Result<Owner> {
    let (devices, mut found) = (qmp.call("query-chardev", json!({}))?, Owner::Nobody(None));
    for device in devices.as_array().into_iter().flatten() {
        let [label, address] =
            ["label", "filename"].map(|key| device[key].as_str().unwrap_or_default());
        match address.strip_prefix("disconnected:") {
            _ if label != "gdb" && !label.starts_with(DEVICE) => {}
            None => return Ok(Owner::Client),
            Some(address) if label == "gdb" && matches!(found, Owner::Nobody(_)) => {
                found = Owner::Nobody(Some(format!("{address},wait=off")));
            }
            Some(_) if label == "gdb" => {}
            Some(_) => found = Owner::Dead(label.into()),
        }
    }
    Ok(found)
}

/// Takes our stub away, and puts back the one that it replaced. Its breakpoints stay.
pub(crate) fn remove(qmp: &mut Qmp, device: &str) -> Result<()> {
    // This works only if its monitor died before the device became the stub.
    if qmp.call("chardev-remove", json!({"id": device})).is_ok() {
        return Ok(());
    }
    let replaced = (device.strip_prefix(DEVICE)).and_then(|rest| hex::decode(rest).ok());
    let replaced = replaced.filter(|address| !address.is_empty());
    let address = String::from_utf8_lossy(replaced.as_deref().unwrap_or(b"none"));
    // It is one command, so that a kill cannot lose the user's stub.
    qmp.monitor(&format!("gdbserver {address}"), 0).map(drop)
}

/// Why the guest has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// At a breakpoint, or after a step.
    Trap(VcpuId),
    Other,
}

pub(crate) struct Stub {
    pub socket: Socket,
    pub device: String,
    /// The last stop that QEMU has reported, and nobody has taken.
    pub stop: Option<Stop>,
    /// How many answers are still to come to the packets that went with a resume.
    unread: usize,
    /// The answers to the last batch that wrote registers, joined.
    pub write_answers: Vec<u8>,
    /// Whether the unread answers are to such a batch.
    keeps_answers: bool,
}

impl Stub {
    pub(crate) fn new(socket: Socket, device: String) -> Self {
        Self {
            socket,
            device,
            stop: None,
            unread: 0,
            write_answers: Vec::new(),
            keeps_answers: false,
        }
    }

    /// Adds a stub that only this process can reach. That stops the guest.
    pub(crate) fn add(qmp: &mut Qmp, replaced: Option<String>, vcpus: u16) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("hbp-qemu-").tempdir()?;
        std::fs::set_permissions(
            &directory,
            std::os::unix::fs::PermissionsExt::from_mode(0o700),
        )?;
        let path = directory.path().join("gdb");
        let (listener, socket) = (UnixListener::bind(&path)?, Socket::connect(&path)?);
        // QEMU takes this second connection when the first ends, however this process has died.
        Socket::connect(&path)?.send(&detach_after_death(vcpus)?, None)?;
        directory.close()?;

        let device = format!("{DEVICE}{}", hex::encode(replaced.unwrap_or_default()));
        let address = json!({"type": "fd", "data": {"str": "hbp"}});
        let backend =
            json!({"type": "socket", "data": {"addr": address, "server": true, "wait": false}});
        qmp.call_with("getfd", json!({"fdname": "hbp"}), Some(listener.as_fd()))?;
        qmp.call("chardev-add", json!({"id": device, "backend": backend}))?;
        let said = qmp.monitor(&format!("gdbserver chardev:{device}"), 0)?;
        if !said.starts_with("Waiting") {
            remove(qmp, &device)?;
            let cause = format!(
                "QEMU cannot debug this guest: {}",
                printable(said.trim().as_bytes())
            );
            return Err(Error::new(ErrorKind::Unsupported, cause)
                .cure("hbp needs KVM or TCG, and a guest whose memory is not encrypted"));
        }
        let mut stub = Self::new(socket, device);
        // Before 8.2, QEMU takes `P` only from a client that has asked for its description.
        stub.ask(&["qXfer:features:read:target.xml:0,1"])?;
        stub.stop = None;
        Ok(stub)
    }

    /// Sends packets, and returns their answers. The guest is stopped afterwards.
    pub(crate) fn ask(&mut self, packets: &[impl AsRef<str>]) -> Result<Vec<Vec<u8>>> {
        let mut answers = Vec::with_capacity(packets.len());
        while answers.len() < packets.len() {
            let count = self.send(&packets[answers.len()..])?;
            let (deadline, wanted) = (Instant::now() + TIMEOUT, answers.len() + count);
            while answers.len() < wanted {
                match self.next_answer()? {
                    Some(answer) => answers.push(answer),
                    None => self.socket.fill_by(deadline)?,
                }
            }
        }
        Ok(answers)
    }

    /// Removes every breakpoint, whoever has set it.
    pub(crate) fn remove_all(&mut self) -> Result<()> {
        // The answer to `?` is a stop reply, so another packet has to show that it has come.
        self.socket.send(b"$?#3f", None)?;
        self.ask(&["qC"])?;
        self.stop = None;
        Ok(())
    }

    /// Like [`ask`](Self::ask), for packets whose answer has to be `OK`.
    pub(crate) fn order(&mut self, packets: &[impl AsRef<str>]) -> Result<()> {
        let answers = self.ask(packets)?;
        let refused = packets
            .iter()
            .zip(answers)
            .find(|(_, answer)| answer != b"OK");
        refused.map_or(Ok(()), |(packet, answer)| {
            let start = packet.as_ref().split(':').next().unwrap_or_default();
            let cause = format!("QEMU answered `{}` to `{start}`", printable(&answer));
            Err(Error::new(ErrorKind::Host, cause))
        })
    }

    /// Sends a few packets, of which the last resumes the guest. Does not wait for their answers.
    pub(crate) fn resume(&mut self, packets: &[String]) -> Result<()> {
        self.unread += self.send(packets)? - 1;
        self.keeps_answers = packets.iter().any(|it| it.starts_with('P'));
        if self.keeps_answers {
            self.write_answers.clear();
        }
        Ok(())
    }

    /// Takes in what has arrived.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.socket.fill()?;
        self.next_answer().map(drop)
    }

    /// Sends as many packets as QEMU handles at once, and returns their number. Somebody else may have
    /// resumed the guest, so the interrupt comes first.
    fn send(&mut self, packets: &[impl AsRef<str>]) -> Result<usize> {
        let (mut batch, mut count) = (Vec::with_capacity(256), 0);
        batch.extend(INTERRUPT);
        for packet in packets.iter().map(AsRef::as_ref) {
            if count > 0 && batch.len() + packet.len() > MAX_BATCH {
                break;
            }
            frame(&mut batch, packet)?;
            count += 1;
        }
        self.socket.send(&batch, None).map(|()| count)
    }

    /// The next answer that somebody waits for. Stop replies go to `stop`.
    fn next_answer(&mut self) -> Result<Option<Vec<u8>>> {
        let received = &mut self.socket.received;
        loop {
            let start = received.iter().position(|&byte| byte == b'$');
            let end = start.and_then(|start| {
                Some(start + received[start..].iter().position(|&byte| byte == b'#')?)
            });
            let Some((start, end)) = start.zip(end).filter(|(_, end)| end + 3 <= received.len())
            else {
                return Ok(None);
            };
            let (body, mut answer) = (&received[start + 1..end], None);
            match (body, self.unread) {
                // It only answers the interrupt before those packets.
                ([b'T', ..], 1..) => {}
                ([b'T', ..], 0) => self.stop = Some(parse_stop(body)),
                (_, 1..) => {
                    self.unread -= 1;
                    if self.keeps_answers {
                        self.write_answers.extend_from_slice(body);
                    }
                }
                (_, 0) => answer = Some(body.to_vec()),
            }
            received.drain(..end + 3);
            if answer.is_some() {
                return Ok(answer);
            }
        }
    }
}

fn frame(batch: &mut Vec<u8>, packet: &str) -> io::Result<()> {
    let sum = packet.bytes().fold(0, u8::wrapping_add);
    write!(batch, "${packet}#{sum:02x}")
}

/// Ends a packet that was cut short, ends any step, removes every breakpoint, and resumes the guest.
fn detach_after_death(vcpus: u16) -> io::Result<Vec<u8>> {
    let mut batch = b"#00".to_vec();
    // Stepping stays on until a stop reply names its vCPU, and would freeze the guest after the detach.
    for thread in 1..=vcpus {
        frame(&mut batch, &format!("vCont;c:{thread:x}"))?;
        batch.extend(INTERRUPT);
    }
    frame(&mut batch, "D;1").map(|()| batch)
}

/// `Z` inserts a breakpoint and `z` removes one. Kind 0 is an int3.
pub(crate) fn breakpoint_packet(letter: char, at: Gva, int3: &Option<(Gpa, u8)>) -> String {
    format!("{letter}{},{:x},1", u8::from(int3.is_none()), at.0)
}

/// Threads count from one, and have a process before them once a gdb has asked for that.
fn parse_stop(packet: &[u8]) -> Stop {
    let vcpu = || {
        let thread = str::from_utf8(packet)
            .ok()?
            .strip_prefix("T05thread:")?
            .split(';')
            .next()?;
        u16::from_str_radix(thread.rsplit('.').next()?, 16)
            .ok()?
            .checked_sub(1)
    };
    vcpu().map_or(Stop::Other, |number| Stop::Trap(VcpuId(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_names_its_vcpu_with_or_without_a_process() {
        assert_eq!(parse_stop(b"T05thread:0b;"), Stop::Trap(VcpuId(10)));
        assert_eq!(parse_stop(b"T05thread:p01.02;"), Stop::Trap(VcpuId(1)));
        for other in [&b"T02thread:01;"[..], b"T05thread:00;", b"T"] {
            assert_eq!(parse_stop(other), Stop::Other);
        }
    }
}
