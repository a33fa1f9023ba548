//! Page walks in plain memory, and the cache that spares them.

use std::hint::black_box;

use criterion::Criterion;
use hbp_core::{Gpa, GuestMemory, Gva, Result, Translations};
use hbp_sim::{Machine, Page};

const MEMORY: u64 = 8 << 20;
const ADDRESS: Gva = Gva(0x7f12_3440_0000);

/// A copy of the model's memory, without its locks.
struct Flat(Vec<u8>);

impl GuestMemory for Flat {
    fn read(&mut self, at: Gpa, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self.0[at.0 as usize..][..buffer.len()]);
        Ok(())
    }

    fn write(&mut self, at: Gpa, bytes: &[u8]) -> Result<()> {
        self.0[at.0 as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

pub(crate) fn walks(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("walk");
    for (name, five_levels, page) in [
        ("4 levels", false, Page::DATA),
        ("5 levels", true, Page::DATA),
        ("2 MiB page", false, Page::DATA.large()),
    ] {
        let machine = Machine::builder()
            .memory(MEMORY)
            .five_level_paging(five_levels)
            .build()
            .unwrap();
        let space = machine.kernel_space();
        machine.map(space, ADDRESS, Gpa(4 << 20), page).unwrap();
        let mut memory = Flat(vec![0; MEMORY as usize]);
        machine.connect().read(Gpa(0), &mut memory.0).unwrap();

        let walk = space.walk_uncached(&mut memory, ADDRESS).unwrap();
        assert!(walk.mapping.is_some());
        group.bench_function(format!("{name}/uncached"), |bencher| {
            bencher.iter(|| space.walk_uncached(&mut memory, black_box(ADDRESS)));
        });
        let mut cache = Translations::default();
        cache.insert(space, ADDRESS, walk, true);
        group.bench_function(format!("{name}/cached"), |bencher| {
            bencher.iter(|| cache.get(space, black_box(ADDRESS)).unwrap());
        });
    }
}
