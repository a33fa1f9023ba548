//! Guest text made safe to show, and suggestions for mistyped names.

use std::fmt::Write;

/// Guest bytes as text that is safe on a terminal. Control characters, direction overrides and
/// invalid UTF-8 become `\xNN` for each byte. Everything else, backslashes too, stays as it is.
pub fn printable(bytes: &[u8]) -> String {
    if bytes.iter().all(|byte| matches!(byte, b' '..=b'~'))
        && let Ok(plain) = str::from_utf8(bytes)
    {
        return plain.into();
    }
    let mut text = String::with_capacity(bytes.len());
    let escape = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            // Writing to a String cannot fail.
            let _ = write!(text, "\\x{byte:02x}");
        }
    };
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let moves_text = matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if character.is_control() || moves_text {
                escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// Up to five of `names` that `wanted` may have been meant as, the likeliest first.
pub fn near_matches<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let allowed = (wanted.len() / 3).clamp(1, 3);
    let distance = |name: &str| {
        let gap = name.len().abs_diff(wanted.len());
        let edits = (gap <= allowed).then(|| strsim::osa_distance(wanted, name));
        let typo = edits.filter(|&edits| edits <= allowed);
        typo.or_else(|| (wanted.len() >= 3 && name.contains(wanted)).then_some(allowed + gap))
    };
    let mut near: Vec<_> = names
        .into_iter()
        .filter_map(|name| Some((distance(name)?, name)))
        .collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(5).map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_broken_text_are_shown_as_bytes() {
        assert_eq!(printable(b" ~\x7f"), r" ~\x7f");
        assert_eq!(printable(b"a\x1b[2J\n\xff\\"), r"a\x1b[2J\x0a\xff\");
        assert_eq!(
            printable("é\u{9b}\u{202e}".as_bytes()),
            r"é\xc2\x9b\xe2\x80\xae"
        );
    }

    #[test]
    fn typos_come_before_longer_names() {
        let names = [
            "vfs_read",
            "do_sys_openat2",
            "do_sys_open",
            "__do_sys_openat_x",
        ];
        let near = near_matches("do_sys_openat", names);
        assert_eq!(near, ["do_sys_openat2", "do_sys_open", "__do_sys_openat_x"]);
    }
}
