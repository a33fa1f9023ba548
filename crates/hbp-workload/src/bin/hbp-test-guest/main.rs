//! Writes the kernel of the Xen domain that `hbp::testing` runs its cases in.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod kernel;

use std::io;
use std::path::Path;
use std::process::ExitCode;

const USAGE: &str = "usage: hbp-test-guest FILE
Writes a PVH kernel to FILE. Boot it for `hbp::testing::Suite::on_test_guest`.";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    match &arguments[..] {
        [flag] if flag == "-h" || flag == "--help" => println!("{USAGE}"),
        [file] if !file.as_encoded_bytes().starts_with(b"-") => {
            if let Err(error) = write(file.as_ref()) {
                eprintln!("hbp-test-guest: cannot write {}: {error}", file.display());
                return ExitCode::FAILURE;
            }
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn write(file: &Path) -> io::Result<()> {
    std::fs::write(file, kernel::HBP_TEST_GUEST)
}

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
fn write(_: &Path) -> io::Result<()> {
    Err(io::Error::other("only a build for x86-64 Linux has it"))
}
