//! Shifts the wall clock of one process, using Linux's `LD_PRELOAD`.

use std::process::Command;
use std::sync::LazyLock;

use super::{Program, SECOND, unique_name};

/// Path of the compiled library. `cc` is available because the crate's dependencies require it.
static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/harness/shifted_clock.c");
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/shifted_clock.so");
    // Another test process may have the library loaded, so it is replaced, not overwritten.
    let temporary_path = format!("{library}.{}", unique_name());
    let arguments = ["-shared", "-fPIC", source, "-o", &temporary_path];
    let status = Command::new("cc").args(arguments).status().unwrap();
    assert!(status.success(), "cannot compile {source}");
    std::fs::rename(temporary_path, library).unwrap();
    library.to_owned()
});

impl Program {
    /// Shifts the process's wall clock by `ms`. SQLite runs in-process, so its clock shifts too.
    pub fn with_clock_shifted(&self, ms: i64) -> Self {
        self.with_env("LD_PRELOAD", &LIBRARY).with_env("SHIFT_SECONDS", &(ms / SECOND).to_string())
    }
}
