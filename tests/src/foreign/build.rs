//! Builds a fixture when its sources have changed.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Builds `tests/NAME` into `target/NAME` with the command that `build` makes from that output
/// directory, unless it is up to date. Returns the directory.
pub(crate) fn build_once(name: &str, build: impl FnOnce(&Path) -> Command) -> PathBuf {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (sources, output) = (tests.join(name), tests.with_file_name("target").join(name));
    fs::create_dir_all(&output).expect("make the output directory");
    let lock = File::create(output.join("lock")).expect("create the lock");
    lock.lock().expect("wait for another process's build");

    let mut hasher = DefaultHasher::new();
    hash_tree(&sources, &mut hasher);
    let (stamp, wanted) = (output.join("stamp"), hasher.finish().to_string());
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        let mut command = build(&output);
        let result = command.current_dir(&sources).output();
        let result = result.unwrap_or_else(|error| {
            panic!("cannot run {command:?}: {error}; `cargo xtask setup` installs it")
        });
        let said = [result.stdout, result.stderr].concat();
        let said = String::from_utf8_lossy(&said);
        assert!(result.status.success(), "{command:?} failed:\n{said}");
        fs::write(stamp, wanted).expect("write the stamp");
    }
    output
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) {
    path.hash(hasher);
    let Ok(entries) = fs::read_dir(path) else {
        return fs::read(path).expect("read a source file").hash(hasher);
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.iter().for_each(|path| hash_tree(path, hasher));
}
