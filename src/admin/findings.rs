//! What `doctor` and `audit` report.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Note,
    Problem,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub subject: &'static str,
    pub message: String,
    pub fix: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub findings: Vec<Finding>,
}

impl Findings {
    pub fn add_ok(&mut self, subject: &'static str, message: impl Into<String>) {
        self.findings.push(Finding { level: Level::Ok, subject, message: message.into(), fix: None });
    }

    pub fn add(&mut self, level: Level, subject: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.findings.push(Finding { level, subject, message: message.into(), fix: Some(fix.into()) });
    }

    pub fn has_problem(&self) -> bool {
        self.findings.iter().any(|finding| finding.level == Level::Problem)
    }
}
