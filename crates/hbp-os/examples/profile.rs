//! Says which kernel each profile describes, and how long it takes to load.

use std::time::Instant;

use hbp_os::Profile;

fn main() -> hbp_core::Result<()> {
    for path in std::env::args_os().skip(1) {
        let start = Instant::now();
        let profile = Profile::open(path)?;
        println!("{} ({:.2?})", profile.identity(), start.elapsed());
    }
    Ok(())
}
