//! Keeps a kernel table as it is, and says who tried to change it: `table-guard GUEST [SYMBOL]`.

use hbp::Watch;

#[tokio::main]
async fn main() -> hbp::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let guest = hbp::attach(arguments.next().unwrap_or("sim:".into())).await?;
    let table = arguments.next().unwrap_or("sys_call_table".into());
    let mut attempts = guest
        .watch(&table, Watch::writes())
        .capture_some(|hit| {
            hit.deny()?;
            let who = hit.process()?.name;
            Ok(hit.access().map(|access| (who, access.offset)))
        })
        .await?;
    eprintln!("armed");
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok((who, offset)) => println!("denied {who} a write to {table}+{offset:#x}"),
            Err(error) => eprintln!("{error}"),
        }
    }
    guest.detach().await
}
