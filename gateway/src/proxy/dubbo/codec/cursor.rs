//! Bounds-checked reading, shared by the serializations.

use super::header::Serialization;

/// How deeply values may nest in a body that has to be skipped.
pub(super) const MAX_DEPTH: usize = 512;

/// Why a body could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("cannot read {0}, only hessian2 and fastjson2")]
    Unsupported(Serialization),
    #[error("the body ends inside a value")]
    Truncated,
    #[error("expected {expected}, found tag {tag:#04x}")]
    Unexpected { expected: &'static str, tag: u8 },
    #[error("malformed {0}")]
    Malformed(&'static str),
    #[error("values nest more than {MAX_DEPTH} deep")]
    TooDeep,
}

pub(super) type Result<T> = std::result::Result<T, DecodeError>;

pub(super) fn unexpected<T>(expected: &'static str, tag: u8) -> Result<T> {
    Err(DecodeError::Unexpected { expected, tag })
}

/// The depth of a value inside one at `depth`.
pub(super) fn deeper(depth: usize) -> Result<usize> {
    match depth < MAX_DEPTH {
        true => Ok(depth + 1),
        false => Err(DecodeError::TooDeep),
    }
}

/// The bytes not yet read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    pub(super) fn peek(&self) -> Result<u8> {
        self.0.first().copied().ok_or(DecodeError::Truncated)
    }

    /// Consumes the next byte if it is `tag`.
    pub(super) fn eat(&mut self, tag: u8) -> bool {
        self.peek() == Ok(tag) && self.skip(1).is_ok()
    }

    pub(super) fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(DecodeError::Truncated)?;
        self.0 = rest;
        Ok(*array)
    }

    pub(super) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(DecodeError::Truncated)
    }

    pub(super) fn skip(&mut self, len: usize) -> Result<()> {
        self.take(len).map(drop)
    }

    /// Reads `len` bytes as the low, big-endian digits of a number that begins with `high`.
    pub(super) fn number(&mut self, high: u8, len: usize) -> Result<usize> {
        let digits = self.take(len)?.iter();
        Ok(digits.fold(high.into(), |number, &low| number << 8 | usize::from(low)))
    }
}
