//! The problems that `kerolox log verify` reports.

use serde::Serialize;

use crate::log::Position;

/// The most findings that are listed. Further ones are only counted.
const LISTED_MAX: usize = 1000;

/// How bad a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// What was synced is not there as it was written.
    Damage,
    /// Frames that were never synced. The next start saves and cuts them.
    TornTail,
    /// Something that a crash can leave, and that a start mends.
    Note,
}

/// One problem in one file, and what the operator can do about it. Its fields are those of the command's JSON.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub file: String,
    /// Within the file.
    pub byte: Option<u64>,
    /// Within the log, if the file is a segment.
    pub position: Option<Position>,
    pub detail: String,
    pub remedy: &'static str,
}

impl Finding {
    pub fn new(severity: Severity, file: &str, detail: impl Into<String>, remedy: &'static str) -> Finding {
        Finding { severity, file: file.into(), byte: None, position: None, detail: detail.into(), remedy }
    }

    pub(super) fn at_byte(self, byte: usize) -> Finding {
        Finding { byte: Some(byte as u64), ..self }
    }
}

/// A bounded list of findings.
#[derive(Debug, Default)]
pub struct Findings {
    pub listed: Vec<Finding>,
    pub unlisted: u64,
    /// How many findings are damage, listed or not.
    pub damage_count: u64,
}

impl Findings {
    pub(super) fn push(&mut self, finding: Finding) {
        self.damage_count += u64::from(finding.severity == Severity::Damage);
        if self.listed.len() < LISTED_MAX {
            self.listed.push(finding);
        } else {
            self.unlisted += 1;
        }
    }
}
