//! Runs the target named in `EBBGATE_FUZZ` under libFuzzer. With none, lists the targets.
#![no_main]

use std::{env, fs, path::Path, process, sync::OnceLock};

use ebbgate::fuzz::{TARGETS, Target};

static TARGET: OnceLock<&Target> = OnceLock::new();

libfuzzer_sys::fuzz_target!(init: choose(), |bytes: &[u8]| {
    (TARGET.wait().run)(bytes);
});

/// Also writes the target's seeds into the corpus directory, which is the first argument.
fn choose() {
    let name = env::var("EBBGATE_FUZZ").unwrap_or_default();
    let Some((target, corpus)) = TARGETS
        .iter()
        .find(|target| target.name == name)
        .zip(env::args().nth(1))
    else {
        TARGETS
            .iter()
            .for_each(|target| println!("{}", target.name));
        process::exit(i32::from(!name.is_empty()));
    };
    for (index, seed) in (target.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("write a seed");
    }
    TARGET.get_or_init(|| target);
}
