//! The settings that apply to every scenario.

use std::path::PathBuf;
use std::sync::OnceLock;

static OPTIONS: OnceLock<Options> = OnceLock::new();

#[derive(clap::Args)]
pub struct Options {
    /// The number of repetitions of each rate comparison
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub repeats: u32,
    /// Multiplies every order count
    #[arg(long, default_value_t = 1.0)]
    pub scale: f64,
    /// Skips the baselines and the ceilings
    #[arg(long)]
    pub only_worker: bool,
    /// The `order-release` binary to measure. The library scenarios always use the linked version
    #[arg(long, default_value = env!("CARGO_BIN_EXE_order-release"), hide_default_value = true)]
    pub binary: PathBuf,
}

pub fn init_options(options: Options) {
    assert!(OPTIONS.set(options).is_ok(), "init_options was called twice");
}

pub fn get_options() -> &'static Options {
    OPTIONS.get().expect("main calls init_options before any scenario")
}

/// Multiplies `count` by `--scale` and rounds to a multiple of 10, at least 10.
pub fn scale_count(count: usize) -> usize {
    ((count as f64 * get_options().scale / 10.0).round() as usize).max(1) * 10
}
