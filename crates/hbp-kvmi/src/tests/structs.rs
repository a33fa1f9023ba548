//! Builds messages by the names in libkvmi's headers, so that no test repeats the crate's offsets.

fn entry(name: &str) -> impl Iterator<Item = &'static str> + use<> {
    let mut lines = include_str!("layouts.txt")
        .lines()
        .map(|line| line.split(' '));
    let found = lines.find_map(|mut words| (words.next() == Some(name)).then_some(words));
    found.unwrap_or_else(|| panic!("{name} is not listed"))
}

/// A constant's value, or a structure's size.
pub(super) fn number(name: &str) -> u64 {
    entry(name).next().unwrap().parse().unwrap()
}

/// Copies `bytes` to a field of a `name` structure.
pub(super) fn embed(into: &mut [u8], name: &str, field: &str, bytes: &[u8]) {
    let place = entry(name).find_map(|word| word.strip_prefix(field)?.strip_prefix(':'));
    let (offset, size) = place.expect(field).split_once(':').unwrap();
    let length = bytes.len().min(size.parse().unwrap());
    into[offset.parse().unwrap()..][..length].copy_from_slice(&bytes[..length]);
}

/// A structure that is zero but for these fields.
pub(super) fn make(name: &str, fields: &[(&str, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; number(name) as usize];
    for (field, value) in fields {
        embed(&mut bytes, name, field, &value.to_le_bytes());
    }
    bytes
}

pub(super) fn message(id: u64, seq: u64, parts: &[Vec<u8>]) -> Vec<u8> {
    let body = parts.concat();
    let fields = [("id", id), ("size", body.len() as u64), ("seq", seq)];
    [make("kvmi_msg_hdr", &fields), body].concat()
}

/// The common part of an event.
pub(super) fn event(kind: &str, vcpu: u64) -> Vec<u8> {
    let fields = [
        ("size", number("kvmi_event")),
        ("vcpu", vcpu),
        ("event", number(kind)),
    ];
    make("kvmi_event", &fields)
}

pub(super) fn breakpoint(vcpu: u64) -> Vec<u8> {
    let part = make("kvmi_event_breakpoint", &[("gpa", 0x5123), ("insn_len", 1)]);
    message(1, 77, &[event("KVMI_EVENT_BREAKPOINT", vcpu), part])
}
