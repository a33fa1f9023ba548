//! Races that the lab meets only by chance, with QEMU's side of them written down.

use std::io::{Read, Write as _};
use std::os::unix::net::{UnixListener, UnixStream};

use super::*;
use crate::qmp::Events;
use crate::socket::Socket;

const VCPU: VcpuId = VcpuId(1);
const SITE: u64 = 0xffff_ffff_8100_1000;
const HANDLER: u64 = 0xffff_ffff_8200_0000;

struct Fixture {
    access: RegisterAccess,
    stub: Stub,
    qmp: Qmp,
    stub_peer: UnixStream,
    qmp_peer: UnixStream,
}

fn pair() -> (Socket, UnixStream) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    let socket = Socket::connect(&path).unwrap();
    (socket, listener.accept().unwrap().0)
}

/// The answer to `g`.
fn at(rip: u64, rsp: u64) -> String {
    let mut words = [0; 30];
    (words[7], words[16]) = (rsp, rip);
    hex::encode(words.map(u64::to_le_bytes).concat())
}

impl Fixture {
    fn new() -> Self {
        let ((socket, qmp_peer), (stub, stub_peer)) = (pair(), pair());
        let events = Events::default();
        let qmp = Qmp { socket, events };
        Self {
            access: RegisterAccess::new(&qmp),
            stub: Stub::new(stub, String::new()),
            qmp,
            stub_peer,
            qmp_peer,
        }
    }

    fn answer(&mut self, answers: &[&str]) {
        for answer in answers {
            write!(self.stub_peer, "${answer}#00").unwrap();
        }
    }

    fn foreign_resume(&mut self) {
        writeln!(self.qmp_peer, r#"{{"event": "RESUME"}}"#).unwrap();
    }

    fn read(&mut self) -> Registers {
        (self.access.read(&mut self.stub, &mut self.qmp, VCPU, true)).unwrap()
    }

    fn skip_nop(&mut self, old: &Registers, is_kvm: bool) -> Vec<String> {
        let (old, mut new) = (old.clone(), old.clone());
        new.rip += 5;
        let write = Write { old, new };
        (self.access)
            .write(&mut self.stub, &mut self.qmp, VCPU, write, is_kvm)
            .unwrap()
    }
}

#[test]
fn a_write_selects_its_vcpu_once_another_may_have_stopped_last() {
    let mut fixture = Fixture::new();
    fixture.answer(&[&at(SITE, 0x1000)]);
    let old = fixture.read();
    assert!(fixture.skip_nop(&old, true)[0].starts_with("P10="));

    // The other vCPU has come to the breakpoint too, and the first `g` is answered for it.
    let mut fixture = Fixture::new();
    fixture.foreign_resume();
    fixture.answer(&[&at(SITE, 0x9000), "OK", &at(SITE, 0x1000)]);
    assert_eq!(fixture.read(), old);
    assert_eq!(fixture.skip_nop(&old, true)[0], "Hg2");
}

#[test]
fn a_write_that_lands_in_an_interrupt_handler_is_undone_and_postponed() {
    let mut fixture = Fixture::new();
    fixture.answer(&[&at(SITE, 0x1000)]);
    let old = fixture.read();
    fixture.answer(&["OK", &at(HANDLER, 0x1000), "OK", "OK", "OK"]);
    fixture.answer(&["OK", &at(SITE + 5, 0x1000), "OK"]);
    assert_eq!(fixture.skip_nop(&old, false), ["z1,ffffffff81001005,1"]);
    assert_eq!(fixture.access.take_postponed(&old).unwrap().rip, SITE + 5);

    let mut sent = [0; 4096];
    let length = fixture.stub_peer.read(&mut sent).unwrap();
    let sent = str::from_utf8(&sent[..length]).unwrap();
    let (write, undo) = sent.rsplit_once("Hg2").unwrap();
    assert!(write.contains("$Z1,ffffffff81001005,1"), "{sent}");
    assert!(undo.contains(&registers::set_rip(HANDLER)), "{sent}");
}

#[test]
fn a_forked_child_is_not_taken_for_its_parent() {
    let mut parent = Registers::default();
    (parent.cpl, parent.cr3) = (3, 0x1000);
    let mut child = parent.clone();
    child.cr3 = 0x8000;
    assert!(is_unmoved(&parent, &parent) && !is_unmoved(&parent, &child));
}
