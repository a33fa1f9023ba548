//! Prints every program that a Linux guest starts, and every connection that it makes:
//! `syscall-sensor GUEST`.

#[tokio::main]
async fn main() -> hbp::Result<()> {
    let guest = hbp::attach(std::env::args().nth(1).unwrap_or_default()).await?;
    let watched = guest.syscalls().only(["execve", "connect"]);
    let mut calls = watched.stream().await?;
    eprintln!("armed");
    while let Some(call) = calls.next().await {
        match call {
            // A call comes twice. Only its return is sure to have all its strings.
            Ok(call) if call.result.is_some() => println!("{} {call}", call.process.pid),
            Ok(_) => {}
            Err(error) => eprintln!("{error}"),
        }
    }
    guest.detach().await
}
