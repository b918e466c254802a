//! The part of Hessian 2.0 that a proxy needs: strings, and skipping everything else.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::cursor::{Cursor, DecodeError, Result, deeper, unexpected};

pub(super) const NULL: u8 = b'N';
pub(super) const MAP: u8 = b'H';
pub(super) const END: u8 = b'Z';
pub(super) const INT_ZERO: u8 = 0x90;

/// The most UTF-16 units that Java puts in one chunk of a string.
const CHUNK: usize = 0x8000;

pub(super) fn string<'a>(input: &mut Cursor<'a>) -> Result<Option<Cow<'a, str>>> {
    if input.eat(NULL) {
        return Ok(None);
    }
    let mut text = Cow::Borrowed("");
    chunks(input, |chunk| text += decode(chunk))?;
    Ok(Some(text))
}

/// Reads an int that is a length, an index or a flag, and so is never negative.
pub(super) fn count(input: &mut Cursor<'_>) -> Result<usize> {
    match input.byte()? {
        tag @ 0x90..=0xbf => input.number(tag - 0x90, 0),
        tag @ 0xc8..=0xcf => input.number(tag - 0xc8, 1),
        tag @ 0xd4..=0xd7 => input.number(tag - 0xd4, 2),
        b'I' => input.number(0, 4),
        tag => unexpected("a count", tag),
    }
}

/// Skips `arguments` values, and looks `key` up in the map that follows them.
pub(super) fn attachment<'a>(
    input: Cursor<'a>,
    arguments: usize,
    key: &str,
) -> Result<Option<Cow<'a, str>>> {
    let classes = SmallVec::new();
    let mut stream = Stream { input, classes };
    stream.skip_values(arguments, 0)?;
    match stream.input.byte()? {
        NULL => return Ok(None),
        MAP => {}
        b'M' => stream.skip_type()?,
        tag => return unexpected("the attachments", tag),
    }
    while !stream.input.eat(END) {
        if string(&mut stream.input)?.as_deref() == Some(key) {
            return string(&mut stream.input);
        }
        stream.skip_value(0)?;
    }
    Ok(None)
}

pub(super) fn write_string(out: &mut Vec<u8>, mut text: &str) {
    // No character has more UTF-16 units than UTF-8 bytes, so a cut by bytes is short enough.
    while text.len() > CHUNK {
        let chunk;
        (chunk, text) = text.split_at(text.floor_char_boundary(CHUNK));
        write_chunk(out, chunk, Position::Inner);
    }
    write_chunk(out, text, Position::Last);
}

/// A stream of values. An object's length is known only from a class defined earlier in it.
struct Stream<'a> {
    input: Cursor<'a>,
    /// The number of fields of each class defined so far.
    classes: SmallVec<[usize; 16]>,
}

impl Stream<'_> {
    fn skip_value(&mut self, depth: usize) -> Result<()> {
        while self.input.eat(b'C') {
            self.define_class()?;
        }
        let input = &mut self.input;
        match input.peek()? {
            0x00..=0x1f | 0x30..=0x33 | b'R' | b'S' => return chunks(input, drop),
            0x20..=0x2f | 0x34..=0x37 | b'A' | b'B' => return skip_binary(input),
            _ => {}
        }
        match input.byte()? {
            NULL | b'T' | b'F' | 0x5b | 0x5c | 0x80..=0xbf | 0xd8..=0xef => Ok(()),
            0x5d | 0xc0..=0xcf | 0xf0..=0xff => input.skip(1),
            0x5e | 0x38..=0x3f | 0xd0..=0xd7 => input.skip(2),
            b'I' | b'K' | b'Y' | 0x5f => input.skip(4),
            b'D' | b'J' | b'L' => input.skip(8),
            b'Q' => count(input).map(drop),
            tag => self.skip_container(tag, deeper(depth)?),
        }
    }

    fn skip_container(&mut self, tag: u8, depth: usize) -> Result<()> {
        if matches!(tag, b'M' | b'U' | b'V' | 0x70..=0x77) {
            self.skip_type()?;
        }
        let values = match tag {
            MAP | b'M' | b'U' | b'W' => {
                while !self.input.eat(END) {
                    self.skip_value(depth)?;
                }
                0
            }
            b'V' | b'X' => count(&mut self.input)?,
            0x70..=0x7f => usize::from(tag & 7),
            0x60..=0x6f => self.fields(usize::from(tag - 0x60))?,
            b'O' => count(&mut self.input).and_then(|class| self.fields(class))?,
            _ => return unexpected("a value", tag),
        };
        self.skip_values(values, depth)
    }

    fn skip_values(&mut self, values: usize, depth: usize) -> Result<()> {
        for _ in 0..values {
            self.skip_value(depth)?;
        }
        Ok(())
    }

    /// Skips the type of a list or map: a name, or the index of an earlier one.
    fn skip_type(&mut self) -> Result<()> {
        match self.input.peek()? {
            b'I' | 0x80.. => count(&mut self.input).map(drop),
            _ => chunks(&mut self.input, drop),
        }
    }

    fn define_class(&mut self) -> Result<()> {
        chunks(&mut self.input, drop)?;
        let fields = count(&mut self.input)?;
        self.classes.push(fields);
        (0..fields).try_for_each(|_| chunks(&mut self.input, drop))
    }

    fn fields(&self, class: usize) -> Result<usize> {
        let fields = self.classes.get(class).copied();
        fields.ok_or(DecodeError::Malformed("object: its class is not defined"))
    }
}

fn skip_binary(input: &mut Cursor<'_>) -> Result<()> {
    loop {
        let tag = input.byte()?;
        let len = match tag {
            0x20..=0x2f => input.number(tag - 0x20, 0)?,
            0x34..=0x37 => input.number(tag - 0x34, 1)?,
            b'A' | b'B' => input.number(0, 2)?,
            _ => return unexpected("binary data", tag),
        };
        input.skip(len)?;
        if tag != b'A' {
            return Ok(());
        }
    }
}

/// Reads a string, handing over the bytes of each of its chunks.
fn chunks<'a>(input: &mut Cursor<'a>, mut each: impl FnMut(&'a [u8])) -> Result<()> {
    loop {
        let tag = input.byte()?;
        let units = match tag {
            0x00..=0x1f => input.number(tag, 0)?,
            0x30..=0x33 => input.number(tag - 0x30, 1)?,
            b'R' | b'S' => input.number(0, 2)?,
            _ => return unexpected("a string", tag),
        };
        each(input.take(byte_len(*input, units)?)?);
        if tag != b'R' {
            return Ok(());
        }
    }
}

/// Hessian counts UTF-16 units, and encodes each by itself in one to three bytes.
fn byte_len(mut input: Cursor<'_>, units: usize) -> Result<usize> {
    if input.0.get(..units).is_some_and(<[u8]>::is_ascii) {
        return Ok(units);
    }
    let before = input.0.len();
    for _ in 0..units {
        unit(&mut input)?;
    }
    Ok(before - input.0.len())
}

fn unit(input: &mut Cursor<'_>) -> Result<u16> {
    let (high, len) = match input.byte()? {
        lead @ 0x00..=0x7f => (lead, 0),
        lead @ 0xc0..=0xdf => (lead & 0x1f, 1),
        lead @ 0xe0..=0xef => (lead & 0x0f, 2),
        _ => return Err(DecodeError::Malformed("string")),
    };
    let rest = input.take(len)?.iter();
    Ok(rest.fold(high.into(), |unit, low| unit << 6 | u16::from(low & 0x3f)))
}

/// A chunk is UTF-8, unless it holds a surrogate pair.
fn decode(chunk: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(chunk) {
        return text.into();
    }
    let mut input = Cursor(chunk);
    let units: Vec<u16> = std::iter::from_fn(|| unit(&mut input).ok()).collect();
    String::from_utf16_lossy(&units).into()
}

enum Position {
    Inner,
    Last,
}

fn write_chunk(out: &mut Vec<u8>, chunk: &str, position: Position) {
    let [.., high, low] = chunk.encode_utf16().count().to_be_bytes();
    match (position, high, low) {
        (Position::Inner, ..) => out.extend([b'R', high, low]),
        (Position::Last, 0, ..0x20) => out.push(low),
        (Position::Last, ..4, _) => out.extend([0x30 + high, low]),
        (Position::Last, ..) => out.extend([b'S', high, low]),
    }
    if chunk.is_ascii() {
        return out.extend_from_slice(chunk.as_bytes());
    }
    for unit in chunk.encode_utf16() {
        let bits = |shift: u8| (unit >> shift) as u8 & 0x3f;
        match unit {
            ..0x80 => out.push(unit as u8),
            0x80..0x800 => out.extend([0xc0 | bits(6), 0x80 | bits(0)]),
            _ => out.extend([0xe0 | bits(12), 0x80 | bits(6), 0x80 | bits(0)]),
        }
    }
}
