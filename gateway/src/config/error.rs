//! Turns a fault into a message that names the line and the cure.

use std::fmt;

use toml::de::{DeTable, DeValue};

#[derive(Debug, thiserror::Error)]
pub struct Error {
    /// Its number and its text.
    line: Option<(usize, String)>,
    message: String,
}

impl Error {
    pub(super) fn from_toml(text: &str, error: &toml::de::Error) -> Self {
        let message =
            explain_unknown(error.message()).unwrap_or_else(|| error.message().to_owned());
        Self::at(text, error.span().map(|span| span.start), message)
    }

    pub(super) fn from_fault(text: &str, fault: Fault) -> Self {
        let root = DeTable::parse(text).map(|table| DeValue::Table(table.into_inner()));
        let mut value = root.as_ref().ok();
        let mut offset = None;
        for key in &fault.path {
            let inner = value.and_then(|value| {
                value
                    .get(key.as_str())
                    .or_else(|| value.get(key.parse::<usize>().ok()?))
            });
            offset = inner.map(|inner| inner.span().start).or(offset);
            value = inner.map(toml::Spanned::get_ref);
        }
        Self::at(text, offset, fault.message)
    }

    /// The cause alone, for settings that came from flags rather than from a file.
    pub fn message(&self) -> &str {
        &self.message
    }

    fn at(text: &str, offset: Option<usize>, message: String) -> Self {
        let number = offset.map(|offset| {
            text.bytes()
                .take(offset)
                .filter(|byte| *byte == b'\n')
                .count()
        });
        let line = number.map(|number| {
            (
                number + 1,
                visible(text.lines().nth(number).unwrap_or_default()),
            )
        });
        Self { line, message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.line {
            Some((number, text)) if text.contains("password") => {
                write!(f, "line {number}: {}", self.message)
            }
            Some((number, text)) => {
                write!(f, "line {number}: {}\n  {number} | {text}", self.message)
            }
            None => f.write_str(&self.message),
        }
    }
}

/// A setting that parses but cannot work.
pub(super) struct Fault {
    /// The keys and indexes that lead to it.
    pub(super) path: Vec<String>,
    pub(super) message: String,
}

/// The candidate most like a word, as a question to append to a message.
pub(super) fn did_you_mean<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| strsim::jaro_winkler(&word, candidate);
    let nearest = candidates.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest
        .map(|nearest| format!("; did you mean `{nearest}`?"))
        .unwrap_or_default()
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn explain_unknown(message: &str) -> Option<String> {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let word = quoted.next()?;
    if message.starts_with("unknown field") {
        Some(format!(
            "unknown key `{word}`{}",
            did_you_mean(word, quoted)
        ))
    } else {
        Some(format!(
            "unknown value{}{}",
            message.strip_prefix("unknown variant")?,
            did_you_mean(word, quoted)
        ))
    }
}

/// The start of a line, with the characters that cannot be seen spelled out.
fn visible(line: &str) -> String {
    let spell = |c: char| match c {
        ' ' | '\t' => c.to_string(),
        _ if c.is_control() || c.is_whitespace() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    line.trim_ascii().chars().take(120).map(spell).collect()
}
