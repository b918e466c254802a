//! Calls. A body holds five strings (the protocol's version, the service, its version, the method
//! and its parameter types), then the arguments, then a map of attachments.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::cursor::DecodeError;
use super::header::{REQUEST, Serialization, TWO_WAY};
use super::value::{Reader, Value, frame};

/// Whom a call is for. Its strings borrow from the body wherever they are stored as UTF-8.
#[derive(Clone, Debug)]
pub struct Invocation<'a> {
    pub service: Cow<'a, str>,
    /// Java consumers send `0.0.0` for a service without a version.
    pub version: Cow<'a, str>,
    /// For a generic call (`$invoke`), the method that it names.
    pub method: Cow<'a, str>,
    /// The parameter types, as in a JVM descriptor.
    parameters: Cow<'a, str>,
    arguments: Reader<'a>,
}

impl<'a> Invocation<'a> {
    /// Reads only the leading strings.
    pub fn parse(serialization: Serialization, body: &'a [u8]) -> Result<Self, DecodeError> {
        let mut body = Reader::new(serialization, body)?;
        let mut next = || body.string().map(Option::unwrap_or_default);
        let _protocol = next()?;
        let mut invocation = Self {
            service: next()?,
            version: next()?,
            method: next()?,
            parameters: next()?,
            arguments: body,
        };
        if matches!(&*invocation.method, "$invoke" | "$invokeAsync") {
            invocation.method = invocation.string_argument()?;
        }
        Ok(invocation)
    }

    /// The service's group. It is among the attachments, so this has to skip every argument.
    pub fn group(&self) -> Result<Option<Cow<'a, str>>, DecodeError> {
        let arguments = parameter_count(&self.parameters);
        let group = self.arguments.attachment(arguments, "group")?;
        Ok(group.filter(|group| !group.is_empty()))
    }

    /// The first argument, which must be a string.
    pub fn string_argument(&self) -> Result<Cow<'a, str>, DecodeError> {
        let mut arguments = self.arguments;
        let argument = arguments.string()?;
        argument.ok_or(DecodeError::Malformed("argument: null, not a string"))
    }
}

/// Whether a call may pass a callback, which ties it to the link that carries it.
///
/// This looks for the attachment's name in the whole body, since attachments have no bound of
/// their own. It never misses one, but an argument that quotes the name also matches.
pub fn has_callback(body: &[u8]) -> bool {
    static NAME: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("sys_callback_arg-"));
    NAME.find(body).is_some()
}

/// A call to a Java method `String method(String argument)`.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub service: &'a str,
    /// `0.0.0` for a service without one.
    pub version: &'a str,
    pub group: Option<&'a str>,
    pub method: &'a str,
    pub argument: &'a str,
    pub two_way: bool,
}

pub fn request_frame(id: u64, serialization: Serialization, call: &Call<'_>) -> Vec<u8> {
    let attachments = [
        ("path", call.service),
        ("interface", call.service),
        ("version", call.version),
        ("group", call.group.unwrap_or_default()),
    ];
    let values = [
        Value::String("2.0.2"),
        Value::String(call.service),
        Value::String(call.version),
        Value::String(call.method),
        Value::String("Ljava/lang/String;"),
        Value::String(call.argument),
        Value::Map(&attachments[..3 + usize::from(call.group.is_some())]),
    ];
    let two_way = if call.two_way { TWO_WAY } else { 0 };
    frame(REQUEST | two_way, serialization, 0, id, &values)
}

/// Counts the types in a descriptor such as `Ljava/lang/String;[BJ`.
fn parameter_count(descriptor: &str) -> usize {
    let mut bytes = descriptor.bytes();
    let mut count = 0;
    while let Some(first) = bytes.find(|&byte| byte != b'[') {
        if first == b'L' {
            bytes.find(|&byte| byte == b';');
        }
        count += 1;
    }
    count
}
