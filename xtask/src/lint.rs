//! Each language's usual linter. Any warning is a failure.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::setup::is_installed;

const BIOME: &str = "@biomejs/biome@2.6.9";
const CARGO_DENY: &str = "0.19.0";

/// Runs every linter, even after one has failed.
pub(crate) fn all(sh: &Shell) -> Result<()> {
    let linters = [format, clippy, dependencies, java, go, shell, javascript];
    let failures = linters.iter().filter_map(|linter| linter(sh).err());
    let failures: Vec<_> = failures.map(|error| error.to_string()).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn format(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo fmt --all --check").run()?)
}

fn clippy(sh: &Shell) -> Result<()> {
    let clippy = cmd!(sh, "cargo clippy --locked --workspace --all-targets");
    Ok(clippy
        .args(["--features=ebbgate/fuzz", "--", "-D", "warnings"])
        .run()?)
}

/// Advisories are left out, since their database changes without a change here.
fn dependencies(sh: &Shell) -> Result<()> {
    let root = sh
        .current_dir()
        .join(format!("target/cargo-deny-{CARGO_DENY}"));
    let deny = root.join("bin/cargo-deny");
    if !deny.exists() {
        // Debian has no package, and conda-forge's saves minutes of compiling.
        let install = match is_installed("micromamba") {
            true => cmd!(
                sh,
                "micromamba create -qy -c conda-forge -p {root} cargo-deny={CARGO_DENY}"
            ),
            false => cmd!(
                sh,
                "cargo install --locked --root {root} cargo-deny@{CARGO_DENY}"
            ),
        };
        install.run()?;
    }
    Ok(cmd!(sh, "{deny} --locked check licenses bans sources").run()?)
}

/// The build itself has javac's warnings on, as errors.
fn java(sh: &Shell) -> Result<()> {
    let _inside = sh.push_dir("tests/java");
    Ok(cmd!(sh, "mvn --batch-mode --quiet compile checkstyle:check").run()?)
}

fn go(sh: &Shell) -> Result<()> {
    let _inside = sh.push_dir("tests/go");
    let unformatted = cmd!(sh, "gofmt -l .").read()?;
    ensure!(unformatted.is_empty(), "run gofmt on:\n{unformatted}");
    Ok(cmd!(sh, "go vet ./...").run()?)
}

fn shell(sh: &Shell) -> Result<()> {
    let shebang = "^#!.*[ /](ba)?sh$";
    let scripts = cmd!(sh, "git grep -lE {shebang} -- :!*.md :!*.rs").read()?;
    Ok(cmd!(sh, "shellcheck").args(scripts.lines()).run()?)
}

fn javascript(sh: &Shell) -> Result<()> {
    let scripts = cmd!(sh, "git ls-files *.js *.css").read()?;
    let biome = cmd!(sh, "npx --yes {BIOME} lint --error-on-warnings");
    Ok(biome.args(scripts.lines()).run()?)
}
