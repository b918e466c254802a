//! A provider's URL, which Dubbo stores, form-encoded, as the name of a node.

use std::{collections::BTreeMap, fmt};

use url::form_urlencoded;

use crate::{pool::Service, store::name_in};

/// Marks a gateway's own URLs, and holds the name of its host.
pub(super) const MARKER: &str = "ebbgate";

/// Not a URL by the standard: Dubbo escapes nothing within it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Url {
    pub(super) scheme: String,
    pub(super) authority: String,
    /// What calls name: the interface, unless a context path precedes it.
    pub(super) path: String,
    pub(super) parameters: BTreeMap<String, String>,
}

impl Url {
    pub(super) fn from_key(key: &str) -> Option<Self> {
        let node = name_in(key).replace('+', " ");
        let text = percent_encoding::percent_decode_str(&node).decode_utf8();
        Self::parse(&text.ok()?)
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (location, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, rest) = location.split_once("://")?;
        let (authority, path) = rest.split_once('/')?;
        let (host, port) = authority.rsplit('@').next()?.rsplit_once(':')?;
        let authority = if host.contains(':') && !host.starts_with('[') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        };
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        Some(Self {
            scheme: scheme.to_owned(),
            authority,
            path: path.to_owned(),
            parameters: pairs.map(|(key, it)| (key.into(), it.into())).collect(),
        })
    }

    pub(super) fn key(&self, root: &str) -> String {
        let encode = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_ref()));
        let (interface, node) = (encode(self.interface()), encode(&self.to_string()));
        format!("{root}/{interface}/providers/{node}")
    }

    pub(super) fn get(&self, parameter: &str) -> Option<&str> {
        self.parameters.get(parameter).map(String::as_str)
    }

    pub(super) fn interface(&self) -> &str {
        self.get("interface").unwrap_or(&self.path)
    }

    pub(super) fn service(&self) -> Service {
        let version = self.get("version").filter(|version| *version != "0.0.0");
        Service {
            name: self.path.clone(),
            version: version.unwrap_or_default().into(),
            group: self.get("group").unwrap_or_default().into(),
        }
    }

    /// As Dubbo's consumers decide it: `disabled` outranks `enabled`.
    pub(super) fn is_enabled(&self) -> bool {
        let flag = |name| self.get(name).map(|it| it.eq_ignore_ascii_case("true"));
        flag("disabled").map_or(flag("enabled").unwrap_or(true), |disabled| !disabled)
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.scheme, self.authority, self.path)?;
        for (index, (key, value)) in self.parameters.iter().enumerate() {
            write!(f, "{}{key}={value}", if index == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_is_read_and_written_as_java_does() {
        let key = "/dubbo/a.B%24C/providers/dubbo%3A%2F%2F127.0.0.1%3A20880%2Fa.B%24C\
                   %3Fgroup%3Dblue+sky%26methods%3Dx%2Cy%26version%3D0.0.0";
        let url = Url::from_key(key).unwrap();
        let Service {
            name,
            version,
            group,
        } = url.service();
        assert_eq!([&*name, &*version, &*group], ["a.B$C", "", "blue sky"]);
        assert_eq!(url.key("/dubbo"), key);
    }

    #[test]
    fn odd_authorities_are_understood_and_nonsense_is_not() {
        let authority = |text| Url::parse(text).map(|url| url.authority);
        assert_eq!(authority("dubbo://u:p@::1:80/a").unwrap(), "[::1]:80");
        assert_eq!(authority("tri://[::1]:80/a?").unwrap(), "[::1]:80");
        for text in ["", "dubbo://", "dubbo://host/a", "host:80/a"] {
            assert_eq!(authority(text), None);
        }
    }
}
