use hbp::{Binding, ErrorKind, Fields, Watch};
use hbp_sim::{Call, Machine};

use crate::{DOUBLE, attached};

#[tokio::test]
async fn declared_fields_are_kept_and_an_absent_page_spoils_only_its_own() {
    let machine = Machine::new();
    let double = machine.add(&DOUBLE).unwrap();
    let text = machine.add(b"a\x1bb\0after").unwrap();
    let guest = attached(&machine).await;
    let fields = Fields::new().string(1).bytes(2, 6).string(3).arguments(7);
    let mut records = guest.breakpoint(double).record(fields).await.unwrap();
    assert_eq!(
        machine
            .call(Call::new(double).args([21, text.0, text.0, 8]))
            .unwrap(),
        42
    );

    let record = records.try_next().unwrap().unwrap();
    assert_eq!(
        (record.address(), record.arg(0), record.registers().rsi),
        (double, 21, text.0)
    );
    assert_eq!(record.string(1).unwrap(), hbp::printable(b"a\x1bb"));
    assert_eq!(record.bytes(2).unwrap(), b"a\x1bb\0af");
    assert_eq!(record.string(3).unwrap_err().kind(), ErrorKind::Unreadable);
    // The model's stack ends right above the return address.
    assert_eq!(record.try_arg(6).unwrap_err().kind(), ErrorKind::Unreadable);
    for undeclared in [
        record.try_arg(7).err(),
        record.bytes(0).err(),
        record.process().err(),
    ] {
        assert!(undeclared.unwrap().to_string().contains("declare it"));
    }
    assert_eq!(guest.stats().await.recorded, 0);
}

#[tokio::test]
async fn what_cannot_be_recorded_is_refused() {
    let machine = Machine::new();
    let double = machine.add(&DOUBLE).unwrap();
    let guest = attached(&machine).await;
    let fields = Fields::new;
    for (builder, fields, cause) in [
        (guest.breakpoint(double), fields().string(16), "first 16"),
        (
            guest.breakpoint(double),
            fields().string(usize::MAX),
            "first 16",
        ),
        (
            guest.breakpoint(double),
            fields().bytes(0, 4097),
            "not 4097",
        ),
        (guest.breakpoint(double), fields().bytes(0, 0), "not 0"),
        (
            guest.breakpoint(double).returns(),
            fields(),
            "use `capture`",
        ),
        (
            guest.watch(double, Watch::writes()),
            fields(),
            "use `capture`",
        ),
    ] {
        let refusal = builder.record(fields).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    assert_eq!(machine.snapshot().leftovers(), [""; 0]);
}

#[tokio::test]
async fn prefilter_without_the_patch_says_where_to_get_it() {
    let machine = Machine::new();
    let double = machine.add(&DOUBLE).unwrap();
    let bound = attached(&machine)
        .await
        .breakpoint(double)
        .pid(1)
        .binding(Binding::Prefilter);
    let refusal = bound.record(Fields::new()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(refusal.to_string().contains("docs/fast-path.md"));
}
