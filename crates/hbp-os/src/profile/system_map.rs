//! System.map: an address, a letter and a name on each line, as `nm -n` prints them.

use hbp_core::{Result, printable};

use super::{Build, Description, Entry, address, damaged, invalid};

const DEBIAN_STUB: &str = "ffffffffffffffff B The real System.map";

pub(super) fn parse(text: &str) -> Result<Description> {
    if text.starts_with(DEBIAN_STUB) {
        return Err(invalid("this System.map is Debian's placeholder")
            .cure("use the one in the kernel's -dbg package, under /usr/lib/debug/boot"));
    }
    let (mut symbols, mut stray) = (Vec::new(), None);
    let separator = if text.contains('\n') { '\n' } else { '\r' };
    for (index, line) in text.split(separator).enumerate() {
        let mut words = line.split_whitespace();
        match (words.next(), words.next(), words.next(), words.next()) {
            // A blank line, an undefined symbol, or a module's in a copy of /proc/kallsyms.
            (None, ..) | (Some("U" | "w" | "v"), Some(_), None, _) => {}
            (.., Some(module)) if module.starts_with('[') => {}
            (Some(comment), ..) if comment.starts_with('#') => {}
            words => match entry(words) {
                Some(entry) => symbols.push(entry),
                None => {
                    stray = Some((index + 1, line));
                    break;
                }
            },
        }
    }
    if let Some((number, line)) = stray {
        let line = line.trim().as_bytes();
        let shown = printable(&line[..line.len().min(60)]);
        return Err(invalid(if symbols.is_empty() {
            format!("it is not a PDB, an ISF file or a System.map: it begins with `{shown}`")
        } else {
            format!("line {number} of this System.map is not `ADDRESS TYPE NAME`: `{shown}`")
        }));
    }
    check_whole(&symbols)?;
    Ok(Description {
        build: Build::Linux { banner: None },
        symbols,
        structures: Default::default(),
    })
}

fn entry(words: (Option<&str>, Option<&str>, Option<&str>, Option<&str>)) -> Option<Entry> {
    let (Some(address), Some(letter), Some(name), None) = words else {
        return None;
    };
    let &[letter] = letter.as_bytes() else {
        return None;
    };
    let address = u64::from_str_radix(address, 16).ok()?;
    Some(Entry::new(name.as_bytes(), address, letter))
}

/// The format has no length or checksum, but every kernel has the same first and last symbols.
fn check_whole(symbols: &[Entry]) -> Result<()> {
    let start = address(symbols, "_text").or_else(|| address(symbols, "_stext"));
    match start {
        None => Err(invalid(
            "this System.map has no `_text`, so it is not a kernel's",
        )),
        Some(0) => Err(invalid("the addresses in this System.map are zero")
            .cure("copy /proc/kallsyms as root, or use the kernel package's System.map")),
        Some(start) if start >> 63 == 0 => Err(invalid("this System.map is not a 64-bit kernel's")),
        Some(_) if address(symbols, "_end").is_none() => {
            Err(damaged("this System.map is truncated: it has no `_end`"))
        }
        Some(_) => Ok(()),
    }
}
