//! A command's report, as lines or as JSON.

use std::io::{ErrorKind, Write};

use serde::Serialize;

use super::Outcome;
use crate::admin::findings::{Findings, Level};
use crate::text::escape_control_chars;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `value` as JSON, or else `lines`. Those are escaped, because ids and reasons are untrusted input.
    pub fn print_report(self, value: &impl Serialize, lines: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
        match self.json {
            true => print_text(&(serde_json::to_string_pretty(value)? + "\n")),
            false => print_text(
                &lines.into_iter().map(|line| escape_control_chars(line.trim_end()) + "\n").collect::<String>(),
            ),
        }
    }

    pub fn print_findings(self, findings: &Findings) -> Outcome {
        let mut lines = Vec::new();
        for group in findings.findings.chunk_by(|a, b| a.fix == b.fix) {
            for finding in group {
                let level = match finding.level {
                    Level::Ok => "ok",
                    Level::Note => "note",
                    Level::Problem => "PROBLEM",
                };
                lines.push(format!("{level:8} {}: {}", finding.subject, finding.message));
            }
            lines.extend(group[0].fix.iter().map(|fix| format!("{:8} fix: {fix}", "")));
        }
        self.print_report(findings, lines)?;
        Ok(!findings.has_problem())
    }
}

/// Writes `text` to standard output. A broken pipe, as after `| head`, is not an error.
pub fn print_text(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Formats `heading` and `rows` as lines with aligned columns.
pub fn format_table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|index| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0).min(60));
    rows.iter().map(|row| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect()).collect()
}

/// "1 order", "2 orders".
pub fn format_count(number: impl std::fmt::Display, noun: &str) -> String {
    match number.to_string() {
        one if one == "1" => format!("1 {noun}"),
        many => format!("{many} {noun}s"),
    }
}
