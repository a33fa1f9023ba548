//! Prints the first argument and the result of each call that one process makes to a function:
//! `function-hook GUEST nginx 'libc!malloc'`. It ends when the process does.

#[tokio::main]
async fn main() -> hbp::Result<()> {
    let Ok([_, guest, process, function]) = <[_; 4]>::try_from(Vec::from_iter(std::env::args()))
    else {
        eprintln!("usage: function-hook GUEST PROCESS MODULE!FUNCTION");
        std::process::exit(2);
    };
    let guest = hbp::attach(guest).await?;
    let mut calls = guest
        .breakpoint(&function)
        .process(process)
        .returns()
        .capture_some(|hit| Ok(hit.return_value().map(|result| (hit.arg(0), result))))
        .await?;
    eprintln!("armed");
    while let Some(call) = calls.next().await {
        match call {
            Ok((argument, result)) => println!("{function}({argument:#x}) = {result:#x}"),
            Err(error) => eprintln!("{error}"),
        }
    }
    guest.detach().await
}
