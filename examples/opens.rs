//! Prints every file that a Linux guest opens: `opens GUEST`.

#[tokio::main]
async fn main() -> hbp::Result<()> {
    let guest = hbp::attach(std::env::args().nth(1).unwrap_or("sim:".into())).await?;
    let mut opens = guest
        .breakpoint("do_sys_openat2")
        .capture(|hit| Ok((hit.process()?.name, hit.read_c_string(hit.arg(1))?)))
        .await?;
    while let Some(open) = opens.next().await {
        match open {
            Ok((who, path)) => println!("{who} opens {path}"),
            Err(unreadable) => eprintln!("{unreadable}"),
        }
    }
    guest.detach().await
}
