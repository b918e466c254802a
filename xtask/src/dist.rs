//! Builds a Debian package and a tarball from one tree of files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::setup::Need;

pub(crate) const NEEDS: &[Need] = &[("dpkg-shlibdeps", "dpkg-dev")];

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "The ebbgate contributors <maintainers@ebbgate.invalid>";

const MANUAL: [&str; 8] = [
    "README.md",
    "CHANGELOG.md",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "docs",
    "examples",
    "packaging/monitoring",
    "packaging/systemd",
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/ebbgate"),
    ("zsh", "share/zsh/vendor-completions/_ebbgate"),
    ("fish", "share/fish/vendor_completions.d/ebbgate.fish"),
];

/// Packages `binary`, or else a new release build, into `target/dist`.
pub(crate) fn build(sh: &Shell, target: &Path, binary: Option<PathBuf>) -> Result<()> {
    let binary = match binary {
        Some(binary) => std::path::absolute(binary)?,
        None => {
            cmd!(
                sh,
                "cargo build --locked --release --workspace --bin=ebbgate"
            )
            .run()?;
            target.join("release/ebbgate")
        }
    };
    let (dist, root) = (target.join("dist"), target.join("dist/root"));
    sh.remove_path(&dist)?;
    stage(sh, &binary, &root)?;
    for package in [tarball(sh, &root, &dist)?, debian(sh, &root, &dist)?] {
        println!("{}", package.display());
    }
    Ok(sh.remove_path(root)?)
}

/// Lays the files out as they are installed.
fn stage(sh: &Shell, binary: &Path, root: &Path) -> Result<()> {
    let usr = root.join("usr");
    cmd!(sh, "install -D {binary} {usr}/bin/ebbgate").run()?;
    let install = || cmd!(sh, "install -D --mode=644 --target-directory");
    let unit = "packaging/systemd/ebbgate.service";
    install()
        .arg(usr.join("lib/systemd/system"))
        .arg(unit)
        .run()?;
    install()
        .arg(root.join("etc/ebbgate"))
        .arg("packaging/ebbgate.toml")
        .run()?;

    let doc = sh.create_dir(usr.join("share/doc/ebbgate"))?;
    // In the same places, so that the manual's links hold.
    cmd!(sh, "cp -r --parents {MANUAL...} {doc}").run()?;
    cmd!(sh, "cp packaging/copyright {doc}").run()?;

    let man = sh.create_dir(usr.join("share/man/man1"))?;
    cmd!(sh, "{binary} man {man}").run()?;
    cmd!(sh, "gzip -9 --no-name --recursive {man}").run()?;
    for (shell, path) in COMPLETIONS {
        let script = cmd!(sh, "{binary} completions {shell}").read()?;
        sh.write_file(usr.join(path), script + "\n")?;
    }
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {root}").run()?)
}

/// One directory, with `bin`, `etc`, `lib` and `share` in it.
fn tarball(sh: &Shell, root: &Path, dist: &Path) -> Result<PathBuf> {
    let name = format!("ebbgate-{VERSION}-{}-linux", std::env::consts::ARCH);
    let path = dist.join(format!("{name}.tar.gz"));
    let rename = format!("--transform=s,^usr,{name},;s,^etc,{name}/etc,");
    let plain = ["--owner=root", "--group=root", "--sort=name"];
    cmd!(sh, "tar -czf {path} {plain...} {rename} -C {root} usr etc").run()?;
    Ok(path)
}

fn debian(sh: &Shell, root: &Path, dist: &Path) -> Result<PathBuf> {
    changelog(sh, &root.join("usr/share/doc/ebbgate/changelog"))?;
    let overrides = root.join("usr/share/lintian/overrides/ebbgate");
    cmd!(
        sh,
        "install -D -m644 packaging/lintian-overrides {overrides}"
    )
    .run()?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let usage = cmd!(sh, "du -sk --apparent-size {root}").read()?;
    let control = sh
        .read_file("packaging/debian/control")?
        .replace("${version}", VERSION)
        .replace("${architecture}", &architecture)
        .replace("${maintainer}", MAINTAINER)
        .replace("${size}", usage.split('\t').next().unwrap_or_default())
        .replace(
            "${libraries}",
            &libraries(sh, &root.join("usr/bin/ebbgate"))?,
        );
    cmd!(sh, "cp -r packaging/debian {root}/DEBIAN").run()?;
    sh.write_file(root.join("DEBIAN/control"), control)?;
    cmd!(sh, "chmod -R u=rwX,go=rX {root}/DEBIAN").run()?;

    let path = dist.join(format!("ebbgate_{VERSION}_{architecture}.deb"));
    cmd!(sh, "dpkg-deb --root-owner-group --build {root} {path}").run()?;
    Ok(path)
}

/// Debian requires one in its own format. The changes themselves stand only in `CHANGELOG.md`.
fn changelog(sh: &Shell, path: &Path) -> Result<()> {
    let date = cmd!(sh, "date --utc --rfc-email --reference=CHANGELOG.md").read()?;
    let entry = format!(
        "ebbgate ({VERSION}) unstable; urgency=medium\n\n  * See CHANGELOG.md.\n\n -- {MAINTAINER}  {date}\n"
    );
    sh.write_file(path, entry)?;
    cmd!(sh, "chmod 644 {path}").run()?;
    Ok(cmd!(sh, "gzip -9 --no-name {path}").run()?)
}

/// The packages that the binary links against, with their least versions.
fn libraries(sh: &Shell, binary: &Path) -> Result<String> {
    // The tool runs only in what looks like a source package.
    let source = sh.create_temp_dir()?;
    let _inside = sh.push_dir(source.path());
    sh.write_file("debian/control", "Source: ebbgate\n")?;
    let found = cmd!(sh, "dpkg-shlibdeps --warnings=0 -O {binary}").read()?;
    let (_, packages) = found.split_once('=').context("no libraries were found")?;
    Ok(packages.to_owned())
}
