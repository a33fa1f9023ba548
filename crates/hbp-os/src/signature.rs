//! Function types, reduced to what showing a value needs.

/// A function's parameters and result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The parameters, in order.
    pub parameters: Vec<Parameter>,
    /// The result, unless there is none.
    pub result: Option<ValueKind>,
}

/// One parameter of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name, safe to print.
    pub name: String,
    /// Its type as C spells it, safe to print.
    pub type_name: String,
    /// How to read it.
    pub kind: ValueKind,
}

/// How to read a value that a register holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueKind {
    /// A signed integer of this many bytes.
    Signed(u8),
    /// An unsigned integer of this many bytes.
    Unsigned(u8),
    /// A truth value.
    Bool,
    /// A pointer to text that ends with a NUL.
    CString,
    /// Any other pointer, or something best shown in hexadecimal.
    Pointer,
}
