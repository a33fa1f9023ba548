//! What `cargo xtask bench --qemu` runs on the lab's KVM host: a hit on `getppid` with `hbp trace`, with a
//! bare client of the gdb stub, and with gdb's `dprintf`.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use hbp_lab::{Qemu, Signal};

const FUNCTION: &str = "__x64_sys_getppid";
const LIMIT: f64 = 1.1;
/// RFLAGS in the answer to `g`, in hexadecimal digits.
const FLAGS: Range<usize> = 17 * 16..17 * 16 + 8;
const RESUME_FLAG: u32 = 1 << 16;

fn main() -> Result<()> {
    let calls: usize = env::args()
        .nth(1)
        .context("usage: qemu-study CALLS")?
        .parse()?;
    let qemu = Qemu::builder()
        .args(&["-gdb", "unix:gdb,server=on,wait=off"])
        .boot();
    let site = qemu.symbol(FUNCTION);
    let mut caller = qemu.spawn("exec caller");
    let mut median = |name: &str| -> Result<f64> {
        caller.send_line(&format!("getppid {calls}"));
        let median = caller
            .read_line()
            .split(' ')
            .next()
            .context("no answer")?
            .parse()?;
        println!("{name:<16}{median:>10}");
        Ok(median)
    };
    println!("The median ticks of {calls} calls of getppid, emulated:");
    median("no breakpoint")?;

    let mut stub = BufReader::new(UnixStream::connect(qemu.path("gdb"))?);
    let mut interrupter = stub.get_ref().try_clone()?;
    send(
        &stub,
        &[
            "qXfer:features:read:target.xml:0,1",
            &format!("Z1,{site:x},1"),
            "c",
        ],
    )?;
    while receive(&mut stub)? != "OK" {}
    let client = thread::spawn(|| serve(stub));
    let bare = median("a bare client")?;
    interrupter.write_all(b"\x03")?;
    ensure!(
        client.join().expect("it does not panic")? == calls,
        "the bare client's count is wrong"
    );
    drop(interrupter);

    let mut beside = |name: &str, command: &str| -> Result<f64> {
        let mut tracer = hbp_lab::spawn(&format!("exec {command} >records"));
        tracer.wait_for_stderr("armed");
        let ticks = median(name)?;
        tracer.signal(Signal::INT);
        let counted = tracer.wait().stderr.contains(&format!(" {calls} hits"));
        let hits = fs::read_to_string("records")?.matches(FUNCTION).count();
        ensure!(counted || hits == calls, "{name} has reported {hits} hits");
        Ok(ticks)
    };
    let trace = format!("hbp trace {} {FUNCTION}", qemu.name());
    let ours = beside("hbp, counting", &format!("{trace} --count-by 0"))?;
    beside("hbp trace", &trace)?;
    let (gdb, socket) = (hbp_lab::debian_program("gdb").join(" "), qemu.path("gdb"));
    let commands = format!(
        r#"-ex 'target remote {}' -ex 'dprintf *{site:#x},"{FUNCTION} %lx\n",$rdi' -ex 'shell echo armed >&2' -ex continue -ex detach"#,
        socket.display()
    );
    beside("gdb's dprintf", &format!("{gdb} -nx -batch {commands}"))?;
    let verdict = if ours / bare <= LIMIT {
        "met"
    } else {
        "MISSED"
    };
    println!(
        "hbp counting, to the bare client: {:.3}, limit {LIMIT}: {verdict}",
        ours / bare
    );
    Ok(())
}

/// The least that a hit can cost: read the registers, set the resume flag and go on. Returns the hits.
fn serve(mut stub: BufReader<UnixStream>) -> Result<usize> {
    let mut hits = 0;
    while receive(&mut stub)?.starts_with("T05") {
        send(&stub, &["g"])?;
        let flags = u32::from_str_radix(&receive(&mut stub)?[FLAGS], 16)?;
        send(
            &stub,
            &[
                &format!("P11={:08x}", flags | RESUME_FLAG.swap_bytes()),
                "c",
            ],
        )?;
        receive(&mut stub)?;
        hits += 1;
    }
    send(&stub, &["D;1"])?;
    receive(&mut stub).map(|_| hits)
}

fn send(stub: &BufReader<UnixStream>, packets: &[&str]) -> Result<()> {
    let framed = |body: &&str| format!("${body}#{:02x}", body.bytes().fold(0, u8::wrapping_add));
    Ok(stub
        .get_ref()
        .write_all(String::from_iter(packets.iter().map(framed)).as_bytes())?)
}

fn receive(stub: &mut impl BufRead) -> Result<String> {
    let mut body = Vec::new();
    stub.skip_until(b'$')?;
    stub.read_until(b'#', &mut body)?;
    ensure!(body.pop() == Some(b'#'), "QEMU has closed the connection");
    Ok(String::from_utf8(body)?)
}
