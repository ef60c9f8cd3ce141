//! Text, from bytes as editors save them.

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// The text without byte-order marks, with `\n` for each kind of line end.
///
/// Bytes of a legacy code page become U+FFFD: harmless in a comment, and a mistake anywhere else.
pub fn decode(bytes: &[u8]) -> String {
    // A byte-order mark overrides this guess, which rests on files starting with ASCII.
    let guess = match bytes {
        [0, 1..=127, ..] => UTF_16BE,
        [1..=127, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    // Joining files with `cat` leaves marks in the middle.
    guess.decode(bytes).0.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

/// A message that quotes a file, made short and safe for a terminal or a log.
pub fn printable(message: &str) -> String {
    const LONGEST: usize = 400;
    let mut printable = String::new();
    for character in message.chars() {
        if printable.len() >= LONGEST {
            return printable + "...";
        } else if character.is_control() {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}
