//! Benchmarks the release binary against per-message consumers on real servers. See docs/performance.md.

mod baselines;
mod bench_database;
mod chart;
mod checkout;
mod cli;
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod implementation;
mod options;
mod process;
mod queues;
mod report;
mod resource_usage;
mod scenarios;
mod timing;
mod workload;

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use futures_util::FutureExt;

use cli::{Cli, is_selected};
use options::{get_options, init_options};
use report::Report;

/// The baselines run in this process, so it uses the same allocator as the worker.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { filters, options, bench } = Cli::parse();
    init_options(options);
    if !bench {
        println!("The benchmark runs only under `cargo bench`.");
        return ExitCode::SUCCESS;
    }
    let (mut report, mut failed, started_at) = (Report::default(), Vec::new(), Instant::now());
    for (name, run) in scenarios::SCENARIOS.iter().filter(|(name, _)| is_selected(&filters, name)) {
        println!("\n{name} (at {:.0} s)", started_at.elapsed().as_secs_f64());
        // A failed assertion in one scenario must not discard the measurements of the others.
        if AssertUnwindSafe(run(&mut report)).catch_unwind().await.is_err() {
            failed.push(*name);
        }
    }
    println!("\n{report}");
    if !report.backlogs.is_empty() {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("backlog.svg");
        std::fs::write(&path, chart::render_svg(&report.backlogs)).unwrap();
        println!("The chart is in {}.", path.display());
    }
    println!("The run took {:.0} s, at a scale of {}.", started_at.elapsed().as_secs_f64(), get_options().scale);
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("FAILED: {}", failed.join(", "));
    ExitCode::FAILURE
}
