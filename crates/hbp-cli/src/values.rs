//! The guest's values, as JSON and as text.

use std::fmt::{self, Display};
use std::sync::Arc;

use hbp::{Datum, Frame, Gva, Result, Signature, ValueKind};
use serde::{Serialize, Serializer};

/// A 64-bit value. It is a string in JSON, whose numbers may not hold it.
#[derive(Clone, Copy)]
pub(crate) struct Hex(pub u64);

impl Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl Hex {
    /// A hit has about ten of these, and `Display` would be most of their cost.
    pub(crate) fn format(self, buffer: &mut [u8; 18]) -> &[u8] {
        let (mut rest, mut start) = (self.0, buffer.len());
        loop {
            start -= 1;
            buffer[start] = b"0123456789abcdef"[rest as usize & 15];
            rest >>= 4;
            if rest == 0 {
                buffer[start - 2..start].copy_from_slice(b"0x");
                return &buffer[start - 2..];
            }
        }
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(str::from_utf8(self.format(&mut [0; _])).unwrap_or_default())
    }
}

/// Memory, as two hexadecimal digits a byte.
pub(crate) struct Bytes(pub Vec<u8>);

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A value that is serialised as its `Display` text.
pub(crate) struct AsString<T>(pub T);

impl<T: Display> Serialize for AsString<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// A value of a known type.
pub(crate) enum Value {
    /// An integer of up to 32 bits.
    Small(i64),
    Signed(i64),
    Unsigned(u64),
    Pointer(u64),
    Bool(bool),
    Text(String),
    /// A string at this address, whose page is absent.
    Absent(u64),
}

impl Value {
    pub(crate) fn of(
        kind: ValueKind,
        raw: u64,
        read_text: impl FnOnce() -> Result<String>,
    ) -> Self {
        let unused_bits = |bytes: u8| 64 - 8 * u32::from(bytes.clamp(1, 8));
        match kind {
            ValueKind::Signed(8..) => Self::Signed(raw as i64),
            ValueKind::Signed(bytes) => {
                Self::Small((raw << unused_bits(bytes)) as i64 >> unused_bits(bytes))
            }
            ValueKind::Unsigned(8..) => Self::Unsigned(raw),
            ValueKind::Unsigned(bytes) => {
                Self::Small((raw << unused_bits(bytes) >> unused_bits(bytes)) as i64)
            }
            ValueKind::Bool => Self::Bool(raw as u8 != 0),
            ValueKind::CString if raw != 0 => read_text().map_or(Self::Absent(raw), Self::Text),
            _ => Self::Pointer(raw),
        }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Small(number) | Self::Signed(number) => number.fmt(f),
            Self::Unsigned(number) if *number >> 32 == 0 => number.fmt(f),
            Self::Unsigned(address) | Self::Pointer(address) => Hex(*address).fmt(f),
            Self::Bool(truth) => truth.fmt(f),
            Self::Text(text) => write!(f, "\"{}\"", text.replace('"', r"\x22")),
            Self::Absent(address) => write!(f, "{} (not in memory)", Hex(*address)),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self {
            Self::Small(number) => serializer.serialize_i64(*number),
            Self::Signed(number) => Hex(*number as u64).serialize(serializer),
            Self::Unsigned(number) | Self::Pointer(number) => Hex(*number).serialize(serializer),
            Self::Bool(truth) => serializer.serialize_bool(*truth),
            Self::Text(text) => serializer.serialize_str(text),
            Self::Absent(_) => serializer.serialize_none(),
        }
    }
}

/// An expression's value, in JSON. As elsewhere, a 64-bit number is a string.
pub(crate) struct Json<'a>(pub &'a Datum);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self.0 {
            &Datum::Bool(truth) => serializer.serialize_bool(truth),
            &Datum::Int(number) => serializer.serialize_i64(number),
            &Datum::Signed(number) => Hex(number as u64).serialize(serializer),
            &(Datum::Unsigned(number) | Datum::Pointer(Gva(number))) => {
                Hex(number).serialize(serializer)
            }
            Datum::Text(text) => serializer.serialize_str(text),
            Datum::Bytes(bytes) => Bytes(bytes.clone()).serialize(serializer),
            Datum::Array(elements) => serializer.collect_seq(elements.iter().map(Json)),
            Datum::Struct(members) => {
                serializer.collect_map(members.iter().map(|(name, it)| (&**name, Json(it))))
            }
            Datum::Stack(stack) => {
                serializer.collect_seq(stack.frames.iter().map(AsString::<&Frame>))
            }
            other => serializer.collect_str(other),
        }
    }
}

/// A call's arguments by name.
pub(crate) struct Parameters {
    pub signature: Arc<Signature>,
    pub values: Vec<Value>,
}

impl Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (parameter, value)) in self
            .signature
            .parameters
            .iter()
            .zip(&self.values)
            .enumerate()
        {
            let comma = if index == 0 { "" } else { ", " };
            let space = if parameter.type_name.ends_with('*') {
                ""
            } else {
                " "
            };
            write!(
                f,
                "{comma}{}{space}{} = {value}",
                parameter.type_name, parameter.name
            )?;
        }
        Ok(())
    }
}

impl Serialize for Parameters {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let names = self
            .signature
            .parameters
            .iter()
            .map(|parameter| &parameter.name);
        serializer.collect_map(names.zip(&self.values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hexadecimal_is_the_same_in_json_and_in_text() {
        for value in [0, 1, 0xf, 0x10, 0xabc_def0_1234, u64::MAX] {
            assert_eq!(
                serde_json::to_value(Hex(value)).unwrap(),
                Hex(value).to_string()
            );
        }
    }
}
