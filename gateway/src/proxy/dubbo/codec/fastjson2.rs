//! The part of fastjson2 that a proxy needs. Dubbo writes each value of a body as a four-byte
//! length and a JSONB document, so only the attachments are ever looked into.

use std::borrow::Cow;

use super::cursor::{Cursor, Result, deeper, unexpected};

pub(super) const NULL: u8 = 0xaf;
pub(super) const MAP: u8 = 0xa6;
pub(super) const END: u8 = 0xa5;
pub(super) const INT8: u8 = 0xbd;

const INT32: u8 = 0x48;
/// A Latin-1 string of up to 47 bytes, with its length added to this tag.
const SHORT_LATIN1: u8 = 0x49;
const LATIN1: u8 = 0x79;
const UTF8: u8 = 0x7a;
const UTF16: u8 = 0x7b;
const UTF16_LE: u8 = 0x7c;
const UTF16_BE: u8 = 0x7d;
const SYMBOL: u8 = 0x7f;
const TYPED: u8 = 0x92;

/// Takes the next value of a body.
pub(super) fn document<'a>(body: &mut Cursor<'a>) -> Result<Cursor<'a>> {
    let len = body.number(0, 4)?;
    body.take(len).map(Cursor)
}

pub(super) fn string<'a>(input: &mut Cursor<'a>) -> Result<Option<Cow<'a, str>>> {
    if input.eat(NULL) {
        return Ok(None);
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units).into()
    };
    Ok(Some(match encoded_string(input)? {
        (UTF16, [0xfe, 0xff, bytes @ ..]) | (UTF16 | UTF16_BE, bytes) => {
            utf16(bytes, u16::from_be_bytes)
        }
        (UTF16_LE, bytes) => utf16(bytes, u16::from_le_bytes),
        (tag, bytes) if tag == UTF8 || bytes.is_ascii() => String::from_utf8_lossy(bytes),
        (_, latin1) => latin1.iter().copied().map(char::from).collect(),
    }))
}

/// Reads an int that is a length or a flag, and so is never negative.
pub(super) fn count(input: &mut Cursor<'_>) -> Result<usize> {
    match input.byte()? {
        tag @ 0x00..=0x2f => input.number(tag, 0),
        tag @ 0x38..=0x3f => input.number(tag - 0x38, 1),
        tag @ 0x44..=0x47 => input.number(tag - 0x44, 2),
        INT32 => input.number(0, 4),
        INT8 => input.number(0, 1),
        tag => unexpected("a count", tag),
    }
}

/// Skips `arguments` values, and looks `key` up in the map that follows them.
pub(super) fn attachment<'a>(
    mut body: Cursor<'a>,
    arguments: usize,
    key: &str,
) -> Result<Option<Cow<'a, str>>> {
    for _ in 0..arguments {
        document(&mut body)?;
    }
    let input = &mut document(&mut body)?;
    if input.eat(TYPED) {
        skip_symbol(input, 0)?;
    }
    match input.byte()? {
        NULL => return Ok(None),
        MAP => {}
        tag => return unexpected("the attachments", tag),
    }
    while !input.eat(END) {
        if string(input)?.as_deref() == Some(key) {
            return string(input);
        }
        skip_value(input, 0)?;
    }
    Ok(None)
}

/// Appends a value to a body: its length, and what `write` writes.
pub(super) fn write_document(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; 4]);
    write(out);
    let [.., a, b, c, d] = (out.len() - start - 4).to_be_bytes();
    out[start..start + 4].copy_from_slice(&[a, b, c, d]);
}

pub(super) fn write_string(out: &mut Vec<u8>, text: &str) {
    let [.., a, b, c, d] = text.len().to_be_bytes();
    match text.len() {
        ..48 if text.is_ascii() => out.push(SHORT_LATIN1 + d),
        ..48 => out.extend([UTF8, d]),
        _ => out.extend([UTF8, INT32, a, b, c, d]),
    }
    out.extend_from_slice(text.as_bytes());
}

/// Reads a string as its tag, which names the encoding, and its bytes.
fn encoded_string<'a>(input: &mut Cursor<'a>) -> Result<(u8, &'a [u8])> {
    let tag = input.byte()?;
    let len = match tag {
        SHORT_LATIN1..LATIN1 => usize::from(tag - SHORT_LATIN1),
        LATIN1..=UTF16_BE => count(input)?,
        _ => return unexpected("a string", tag),
    };
    Ok((tag, input.take(len)?))
}

fn is_string(tag: u8) -> bool {
    matches!(tag, SHORT_LATIN1..=UTF16_BE)
}

/// Skips a name: its number, preceded by its text on first use.
fn skip_symbol(input: &mut Cursor<'_>, depth: usize) -> Result<()> {
    if is_string(input.peek()?) {
        encoded_string(input)?;
    }
    skip_value(input, depth)
}

fn skip_value(input: &mut Cursor<'_>, depth: usize) -> Result<()> {
    if is_string(input.peek()?) {
        return encoded_string(input).map(drop);
    }
    let inner = deeper(depth);
    // Most values are some raw bytes followed by some other values.
    let (bytes, values) = match input.byte()? {
        0x00..=0x2f | NULL..=0xb3 | 0xd8..=0xff => (0, 0),
        0x30..=0x3f | INT8 | 0xc8..=0xd7 => (1, 0),
        0x40..=0x47 | 0xbc | 0xc0..=0xc7 => (2, 0),
        INT32 | 0xa9 | 0xac | 0xad | 0xb7 | 0xbf => (4, 0),
        0xab | 0xb5 | 0xbe => (8, 0),
        // A char, a reference, and numbers that are stored as ints.
        0x90 | 0x93 | 0xb4 | 0xb6 | 0xb8 | 0xba => (0, 1),
        // An instant, a decimal, a time, a date and time, and one with a zone.
        0xae | 0xb9 => (0, 2),
        0xa7 => (3, 1),
        0xa8 => (7, 1),
        0xaa => (7, 2),
        // Binary data and a big integer.
        0x91 | 0xbb => (count(input)?, 0),
        // Arrays.
        tag @ 0x94..=0xa3 => (0, usize::from(tag - 0x94)),
        0xa4 => (0, count(input)?),
        SYMBOL => return skip_symbol(input, inner?),
        TYPED => skip_symbol(input, inner?).map(|()| (0, 1))?,
        MAP => {
            while !input.eat(END) {
                skip_value(input, inner?)?;
            }
            (0, 0)
        }
        tag => return unexpected("a value", tag),
    };
    input.skip(bytes)?;
    for _ in 0..values {
        skip_value(input, inner?)?;
    }
    Ok(())
}
