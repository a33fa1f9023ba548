//! What hbp's own code costs on this machine, with no hypervisor: `cargo bench -p hbp-microbench`.

mod dispatch;
mod emulator;
mod walks;

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    dispatch::strategies(&mut criterion);
    dispatch::caches(&mut criterion);
    walks::walks(&mut criterion);
    emulator::emulator(&mut criterion);
    criterion.final_summary();
}
