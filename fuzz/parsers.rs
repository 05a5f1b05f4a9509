//! Fuzzes the target that `$TARGET` names, after writing its seeds into the folder `$CORPUS`. One program serves them
//! all, so that the broker is linked once.
#![no_main]

use std::sync::LazyLock;

#[path = "../tests/broker/fuzzing/mod.rs"]
mod fuzzing;

#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../tests/broker/support"]
mod support {
    pub mod faulty_disk;
    pub mod faulty_store;
    pub mod link;
    pub mod pop;
    pub mod simulation;
    pub mod trace;
}

static TARGET: LazyLock<&fuzzing::Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").unwrap_or_default();
    fuzzing::TARGETS.iter().find(|target| target.name == name).expect("$TARGET names a target")
});

fn write_seeds() {
    let Some(corpus) = std::env::var_os("CORPUS").map(std::path::PathBuf::from) else { return };
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("$CORPUS is a folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.run)(input));
