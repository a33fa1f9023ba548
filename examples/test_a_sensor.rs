//! A sensor and its unit test, which needs no hypervisor: `cargo test --example test-a-sensor`.

use hbp::{Captures, Guest, Result};

/// Streams the names of the processes that open `/etc/shadow`.
async fn snoopers(guest: &Guest) -> Result<Captures<String>> {
    let opens = guest.breakpoint("do_sys_openat2");
    let snoopers = opens.capture_some(|hit| match &*hit.read_c_string(hit.arg(1))? {
        "/etc/shadow" => Ok(Some(hit.process()?.name)),
        _ => Ok(None),
    });
    snoopers.await
}

#[tokio::test]
async fn only_the_reader_of_the_shadow_file_is_reported() -> Result<()> {
    let linux = hbp_sim::linux::Linux::boot();
    let machine = linux.machine().clone();
    let guest = hbp::Attach::via(move || machine.connect()).await?;
    let mut snoopers = snoopers(&guest).await?;
    linux.spawn("cat")?.open("/etc/hosts")?;
    linux.spawn("thief")?.open("/etc/shadow")?;
    assert_eq!(snoopers.try_next(), Some(Ok("thief".into())));
    guest.detach().await
}

#[tokio::main]
async fn main() -> Result<()> {
    let guest = hbp::attach(std::env::args().nth(1).unwrap_or("sim:".into())).await?;
    let mut snoopers = snoopers(&guest).await?;
    while let Some(name) = snoopers.next().await {
        match name {
            Ok(name) => println!("{name} opens /etc/shadow"),
            Err(unreadable) => eprintln!("{unreadable}"),
        }
    }
    guest.detach().await
}
