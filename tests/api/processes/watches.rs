use hbp::{Capabilities, Captures, Guest, Gva, Rights, Watch};
use hbp_sim::linux::Linux;
use hbp_sim::{Call, Machine};

use super::{boot, taken};
use crate::{DOUBLE, attached};

/// `add [rdi], rsi; ret`
const ADD: [u8; 4] = [0x48, 0x01, 0x37, 0xc3];
/// `mov rcx, rsi; mov al, 0xff; rep stosb; ret`
const FILL: [u8; 8] = [0x48, 0x89, 0xf1, 0xb0, 0xff, 0xf3, 0xaa, 0xc3];

/// Each access's kind, its offset, and the bytes that it would leave.
type Seen = (Rights, u64, Vec<u8>);

async fn watch(guest: &Guest, at: Gva, watch: Watch, deny: bool) -> Captures<Seen> {
    let capture = guest.watch(at, watch).capture(move |hit| {
        let access = hit.access().unwrap().clone();
        if deny {
            hit.deny()?;
        }
        Ok((access.kind, access.offset, access.after))
    });
    capture.await.unwrap()
}

/// With views and without, on two pages of zeros.
async fn on_each_machine(case: impl AsyncFn(&Machine, &Guest, Gva)) {
    for capabilities in [Capabilities::XEN, Capabilities::KVMI] {
        let machine = Machine::builder().vcpus(2).capabilities(capabilities);
        let machine = machine.build().unwrap();
        let (data, guest) = (machine.add(&[0; 8192]).unwrap(), attached(&machine).await);
        case(&machine, &guest, data).await;
        guest.detach().await.unwrap();
        assert_eq!(machine.snapshot().leftovers(), [""; 0]);
    }
}

#[tokio::test]
async fn only_the_chosen_kind_of_access_to_the_chosen_bytes_is_reported() {
    on_each_machine(async |machine, guest, data| {
        let mut reads = watch(guest, data + 16, Watch::new(Rights::READ).length(2), false).await;
        let mut writes = watch(guest, data + 17, Watch::writes().length(1), false).await;
        for offset in 15..19 {
            machine
                .call(Call::store_byte(data + offset, offset as u8))
                .unwrap();
        }
        for offset in [8, 9, 17, 18] {
            machine.call(Call::load(data + offset)).unwrap();
        }
        assert_eq!(taken(&mut writes), [(Rights::WRITE, 0, vec![17])]);
        assert_eq!(
            taken(&mut reads),
            [(Rights::READ, 0, vec![16]), (Rights::READ, 1, vec![17])]
        );
    })
    .await;
}

#[tokio::test]
async fn a_write_across_pages_is_reported_and_denied_in_both() {
    on_each_machine(async |machine, guest, data| {
        let mut writes = watch(guest, data + 4094, Watch::writes().length(5), true).await;
        machine.call(Call::store(data + 4092, u64::MAX)).unwrap();
        assert_eq!(
            machine.call(Call::load(data + 4092)),
            Ok(0xff00_0000_0000_ffff)
        );
        let parts = [
            (Rights::WRITE, 0, vec![0xff; 2]),
            (Rights::WRITE, 2, vec![0xff; 3]),
        ];
        assert_eq!(taken(&mut writes), parts);
    })
    .await;
}

#[tokio::test]
async fn a_read_modify_write_is_one_access_and_can_be_denied() {
    on_each_machine(async |machine, guest, data| {
        let add = Call::new(machine.add(&ADD).unwrap()).args([data.0, 5]);
        for (deny, sum) in [(false, 5), (true, 10)] {
            let mut writes = watch(guest, data, Watch::writes().length(1), deny).await;
            machine.call(add.clone()).unwrap();
            assert_eq!(
                taken(&mut writes),
                [(Rights::READ | Rights::WRITE, 0, vec![sum])]
            );
            writes.remove().await;
            assert_eq!(machine.call(Call::load(data)), Ok(5));
        }
    })
    .await;
}

#[tokio::test]
async fn a_string_instruction_is_denied_only_inside_the_range() {
    on_each_machine(async |machine, guest, data| {
        let fill = Call::new(machine.add(&FILL).unwrap()).args([data.0, 8]);
        let mut writes = watch(guest, data + 2, Watch::writes().length(3), true).await;
        machine.call(fill).unwrap();
        assert_eq!(machine.call(Call::load(data)), Ok(0xffff_ff00_0000_ffff));
        let bytes = taken(&mut writes)
            .into_iter()
            .flat_map(|(_, _, bytes)| bytes);
        assert_eq!(Vec::from_iter(bytes), [0xff; 3]);
    })
    .await;
}

#[tokio::test]
async fn each_instruction_that_begins_in_the_range_is_an_execution() {
    on_each_machine(async |machine, guest, _| {
        let code = machine.add(&[&[0x90; 2][..], &DOUBLE].concat()).unwrap();
        let range = Watch::new(Rights::EXECUTE).length(5);
        let mut runs = watch(guest, code + 1, range, false).await;
        assert_eq!(machine.call(Call::new(code).args([4])), Ok(8));
        let offsets = taken(&mut runs)
            .into_iter()
            .map(|(kind, offset, _)| (kind, offset));
        assert_eq!(
            Vec::from_iter(offsets),
            [(Rights::EXECUTE, 0), (Rights::EXECUTE, 1)]
        );
    })
    .await;
}

#[tokio::test]
async fn a_kernel_table_is_guarded_under_any_address() {
    let (linux, guest) = boot(Linux::builder()).await;
    let (machine, table) = (linux.machine(), linux.symbol("sys_call_table").unwrap());
    let entry = machine
        .translate(machine.kernel_space(), table + 24)
        .unwrap();
    let guard = guest
        .watch("sys_call_table", Watch::writes())
        .capture(|hit| {
            hit.deny()?;
            Ok((hit.process()?.name, hit.access().unwrap().offset))
        });
    let mut attempts = guard.await.unwrap();
    let writer = linux.spawn("writer").unwrap();
    writer.run(Call::store(machine.direct(entry), 0)).unwrap();
    assert_eq!(taken(&mut attempts), [("writer".into(), 24)]);
    let original = linux.symbol("close_fd").unwrap().0;
    assert_eq!(writer.run(Call::load(table + 24)), Ok(original));
}
