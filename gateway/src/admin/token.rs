//! The bearer token.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use subtle::ConstantTimeEq;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

/// Has neither `Debug` nor `Display`, so that it cannot reach a log by accident.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub const VARIABLE: &str = "EBBGATE_TOKEN";

    /// Makes a new token, and writes it to its file in a directory.
    pub fn generate(directory: &Path) -> Result<Self> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)?;
        let token = format!("{:032x}", u128::from_ne_bytes(secret));
        // A temporary file has mode 0600, and renaming it leaves no moment with half a token.
        let mut file = NamedTempFile::new_in(directory)?;
        writeln!(file, "{token}")?;
        file.as_file().sync_all()?;
        file.persist(Self::file_in(directory))?;
        Ok(Self(token))
    }

    /// An empty variable counts as unset.
    pub fn from_environment() -> Result<Option<Self>> {
        env::var_os(Self::VARIABLE)
            .filter(|text| !text.is_empty())
            .map(|text| Self::parse(&text.to_string_lossy()).context(Self::VARIABLE))
            .transpose()
    }

    pub fn read(path: &Path) -> Result<Self> {
        fs::read_to_string(path)
            .map_err(Into::into)
            .and_then(|text| Self::parse(&text))
            .with_context(|| format!("cannot read the token in {}", path.display()))
    }

    pub fn file_in(state_dir: &Path) -> PathBuf {
        state_dir.join("token")
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    fn matches(&self, offered: &str) -> bool {
        self.0.as_bytes().ct_eq(offered.as_bytes()).into()
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(
            !text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "a token is one line of printable ASCII"
        );
        Ok(Self(text.to_owned()))
    }
}

/// The tokens that a gateway accepts: the one that it started with, and the one now in its file.
/// Clients can thus move to a new token before an upgrade ends the old.
pub struct Tokens {
    first: Token,
    file: Option<PathBuf>,
}

impl Tokens {
    /// The environment's token, or else the state directory's, which is generated on first use.
    pub fn load(state_dir: &Path) -> Result<Self> {
        if let Some(first) = Token::from_environment()? {
            return Ok(Self { first, file: None });
        }
        let path = Token::file_in(state_dir);
        let first = match path.exists() {
            true => Token::read(&path)?,
            false => Token::generate(state_dir)
                .with_context(|| format!("cannot write a token to {}", path.display()))?,
        };
        Ok(Self {
            first,
            file: Some(path),
        })
    }

    pub(super) async fn accept(&self, offered: &str) -> bool {
        if self.first.matches(offered) {
            return true;
        }
        let Some(file) = self.file.clone() else {
            return false;
        };
        let read = spawn_blocking(move || Token::read(&file)).await;
        matches!(read, Ok(Ok(current)) if current.matches(offered))
    }
}
