//! Builds the kernel programs into the object that the gateway embeds.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::setup::{self, Need};

// The object is the same bytes on every machine only with the same tools.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LLVM: &str = "22";
const PACKAGES: &[Need] = &[
    ("/usr/lib/llvm-22/lib/libLLVMCore.a", "llvm-22-dev"),
    ("/usr/lib/llvm-22/lib/libPolly.a", "libpolly-22-dev"),
];

const LIBRARY: &str = "lib/rustlib/src/rust/library";
const OBJECT: &str = "ebpf/programs.o";

/// Lints and builds the programs. With `check`, compares the result with the committed object
/// instead of replacing it.
pub(crate) fn build(sh: &Shell, check: bool) -> Result<()> {
    let toolchain = Toolchain::install(sh)?;

    toolchain
        .cargo(sh, "clippy")?
        .args(["--", "-D", "warnings"])
        .run()?;
    toolchain.cargo(sh, "build")?.run()?;
    let built = "target/ebpf/bpfel-unknown-none/release/programs";
    let stripped = "target/ebpf/programs.o";
    cmd!(sh, "llvm-objcopy-{LLVM} --strip-debug {built} {stripped}")
        .quiet()
        .run()?;

    if check {
        ensure!(
            sh.read_binary_file(stripped)? == sh.read_binary_file(OBJECT)?,
            "{OBJECT} does not match its source: run `cargo xtask build-ebpf` and commit it"
        );
    } else {
        sh.write_file(OBJECT, sh.read_binary_file(stripped)?)?;
    }
    Ok(())
}

struct Toolchain {
    /// The directory that holds [`LIBRARY`].
    rust_src: PathBuf,
    cargo_home: PathBuf,
    linker: PathBuf,
}

impl Toolchain {
    fn install(sh: &Shell) -> Result<Self> {
        let version = cmd!(sh, "rustc --version").read()?;
        if version.split(' ').nth(1) != Some(RUST) {
            cmd!(
                sh,
                "rustup toolchain install {RUST} --profile minimal --component clippy"
            )
            .run()?;
            sh.set_var("RUSTUP_TOOLCHAIN", RUST);
        }
        let home = env::home_dir().context("no home directory")?;
        let cache = home.join(".cache/ebbgate");
        let rust_src = install_rust_src(sh, &cache)?;
        setup::install(sh, PACKAGES)?;

        let root = cache.join(format!("bpf-linker-{LINKER}"));
        let linker = root.join("bin/bpf-linker");
        if !linker.exists() {
            let path = format!("/usr/lib/llvm-{LLVM}/bin:{}", sh.var("PATH")?);
            cmd!(
                sh,
                "cargo install bpf-linker --version {LINKER} --locked --root {root}"
            )
            .args(["--no-default-features", &format!("--features=llvm-{LLVM}")])
            .env("PATH", path)
            .run()?;
        }

        let cargo_home = env::var_os("CARGO_HOME").map_or(home.join(".cargo"), PathBuf::from);
        Ok(Self {
            rust_src,
            cargo_home,
            linker,
        })
    }

    fn cargo<'a>(&self, sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
        let mut flags = vec![
            // The kernel needs the types of the maps, which come from the debug information.
            "-Cdebuginfo=2".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            // For atomic operations that return a value.
            "-Ctarget-cpu=v3".to_owned(),
            format!("-Clinker={}", self.linker.display()),
        ];
        let mut sources = sh.read_dir(self.cargo_home.join("registry/src"))?;
        sources.extend([self.rust_src.clone(), sh.current_dir().canonicalize()?]);
        flags.extend(
            sources
                .iter()
                .map(|path| format!("--remap-path-prefix={}=", path.display())),
        );

        Ok(cmd!(
            sh,
            "cargo {subcommand} --locked --release --package ebbgate-ebpf"
        )
        .args([
            "--bin=programs",
            "--features=programs",
            "--target-dir=target/ebpf",
        ])
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .args([
            "--config=profile.release.strip=false",
            "--config=profile.release.lto=false",
        ])
        // Lets the stable compiler build `core` for a target that it has no binaries for.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", self.rust_src.join(LIBRARY))
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
    }
}

/// The source of `core`: rustup's, or conda-forge's copy on a machine where rustup cannot add it.
fn install_rust_src(sh: &Shell, cache: &Path) -> Result<PathBuf> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let copy = cache.join(format!("rust-src-{RUST}"));
    if let Some(found) = [&sysroot, &copy]
        .into_iter()
        .find(|root| root.join(LIBRARY).exists())
    {
        return Ok(found.clone());
    }
    if cmd!(sh, "rustup component add rust-src").run().is_ok() {
        return Ok(sysroot);
    }
    cmd!(
        sh,
        "micromamba create -y -q --no-deps -c conda-forge -p {copy} rust-src={RUST}"
    )
    .run()
    .context("neither rustup nor micromamba could install rust-src")?;
    Ok(copy)
}
