//! A file that a peer appends lines to.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(super) struct Journal {
    file: File,
    unread: Vec<u8>,
}

impl Journal {
    pub(super) fn create(path: &Path) -> Self {
        Self {
            file: File::create_new(path).expect("create a journal"),
            unread: Vec::new(),
        }
    }

    /// Hands over each whole line added since the last time, as its first word and the rest.
    pub(super) fn read(&mut self, mut each: impl FnMut(&str, &str)) {
        let read = self.file.read_to_end(&mut self.unread);
        read.expect("read a journal");
        let last = self.unread.iter().rposition(|&byte| byte == b'\n');
        let lines: Vec<u8> = self.unread.drain(..last.map_or(0, |at| at + 1)).collect();
        for line in String::from_utf8_lossy(&lines).lines() {
            let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
            each(word, rest);
        }
    }
}
