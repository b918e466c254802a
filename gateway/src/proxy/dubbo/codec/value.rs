//! The values of a body, read and written alike in either serialization.

use std::borrow::Cow;

use super::cursor::{Cursor, DecodeError, Result};
use super::header::{HEADER_LEN, Header, Serialization};
use super::{fastjson2, hessian2};

#[derive(Clone, Copy, Debug)]
pub(super) enum Reader<'a> {
    Hessian2(Cursor<'a>),
    Fastjson2(Cursor<'a>),
}

impl<'a> Reader<'a> {
    pub(super) fn new(serialization: Serialization, body: &'a [u8]) -> Result<Self> {
        match serialization {
            Serialization::HESSIAN2 => Ok(Self::Hessian2(Cursor(body))),
            Serialization::FASTJSON2 => Ok(Self::Fastjson2(Cursor(body))),
            other => Err(DecodeError::Unsupported(other)),
        }
    }

    /// Reads a string, or a null as `None`.
    pub(super) fn string(&mut self) -> Result<Option<Cow<'a, str>>> {
        match self {
            Self::Hessian2(body) => hessian2::string(body),
            Self::Fastjson2(body) => fastjson2::string(&mut fastjson2::document(body)?),
        }
    }

    /// Reads the number that says what a reply holds.
    pub(super) fn flag(&mut self) -> Result<usize> {
        match self {
            Self::Hessian2(body) => hessian2::count(body),
            Self::Fastjson2(body) => fastjson2::count(&mut fastjson2::document(body)?),
        }
    }

    /// Skips `arguments` values, and looks `key` up in the map that follows them.
    pub(super) fn attachment(self, arguments: usize, key: &str) -> Result<Option<Cow<'a, str>>> {
        match self {
            Self::Hessian2(body) => hessian2::attachment(body, arguments, key),
            Self::Fastjson2(body) => fastjson2::attachment(body, arguments, key),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Null,
    /// The number that says what a reply holds, below 6.
    Flag(u8),
    String(&'a str),
    Map(&'a [(&'a str, &'a str)]),
}

impl Value<'_> {
    fn write_hessian2(self, out: &mut Vec<u8>) {
        use hessian2::{END, INT_ZERO, MAP, NULL, write_string};
        match self {
            Self::Null => out.push(NULL),
            Self::Flag(flag) => out.push(INT_ZERO + flag),
            Self::String(text) => write_string(out, text),
            Self::Map(entries) => write_map(out, [MAP, END], entries, write_string),
        }
    }

    fn write_fastjson2(self, out: &mut Vec<u8>) {
        use fastjson2::{END, INT8, MAP, NULL, write_document, write_string};
        write_document(out, |out| match self {
            Self::Null => out.push(NULL),
            Self::Flag(flag) => out.extend([INT8, flag]),
            Self::String(text) => write_string(out, text),
            Self::Map(entries) => write_map(out, [MAP, END], entries, write_string),
        });
    }
}

/// Encodes a whole frame. A serialization other than fastjson2 gets hessian2: peers decode each
/// frame by its own header, and every release of Dubbo carries hessian2.
pub(super) fn frame(
    kind: u8,
    serialization: Serialization,
    status: u8,
    id: u64,
    values: &[Value<'_>],
) -> Vec<u8> {
    let (serialization, write): (_, fn(_, &mut _)) = match serialization {
        Serialization::FASTJSON2 => (serialization, Value::write_fastjson2),
        _ => (Serialization::HESSIAN2, Value::write_hessian2),
    };
    let mut out = Vec::with_capacity(256);
    out.resize(HEADER_LEN, 0);
    for &value in values {
        write(value, &mut out);
    }
    let header = Header {
        flags: kind | serialization.0,
        status,
        id,
        len: u32::try_from(out.len() - HEADER_LEN).unwrap_or(u32::MAX),
    };
    out[..HEADER_LEN].copy_from_slice(&header.to_bytes());
    out
}

fn write_map(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    entries: &[(&str, &str)],
    write_string: fn(&mut Vec<u8>, &str),
) {
    out.push(open);
    for (key, value) in entries {
        write_string(out, key);
        write_string(out, value);
    }
    out.push(close);
}
