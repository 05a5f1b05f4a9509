//! Records what became of each line, so that after a failure the user knows which lines to send again.

use super::input::Batch;
use crate::client::Error;
use crate::wire::response;

/// Whether the broker stored a line. After a timeout or a lost connection, that is unknown.
#[derive(Clone, Copy, PartialEq)]
enum LineStatus {
    Sent,
    Unknown,
    NotSent,
}

/// The status of every line so far, and the failure that stopped the command, if any.
#[derive(Default)]
pub struct Report {
    sent: u64,
    /// Runs of lines with one status, each with its last line. Only a failure makes more than one run.
    runs: Vec<(LineStatus, u64)>,
    failure: Option<anyhow::Error>,
}

impl Report {
    /// Records the outcome of a batch. Batches must come in the order of the input.
    pub fn add(&mut self, batch: &Batch, error: Option<Error>) {
        let last = batch.messages.last().and_then(|(line, _)| *line).unwrap_or_default();
        self.extend(status(error.as_ref()), last);
        match error {
            // The first failed send replaces any other cause, because it lies before any bad line that was read
            // meanwhile.
            Some(error) if !self.failure.as_ref().is_some_and(|it| it.is::<Error>()) => {
                self.failure = Some(error.into())
            }
            Some(_) => {}
            None => self.sent += batch.messages.len() as u64,
        }
    }

    /// Records a cause to stop other than a failed send.
    pub fn stop(&mut self, cause: anyhow::Error) {
        self.failure.get_or_insert(cause);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Returns how many messages were sent. After a failure, prints the status of every line and returns the failure.
    pub fn finish(mut self, is_input_over: bool) -> anyhow::Result<u64> {
        let Some(failure) = self.failure.take() else { return Ok(self.sent) };
        if !is_input_over {
            self.extend(LineStatus::NotSent, u64::MAX);
        }
        eprintln!("{}", self.text());
        Err(failure)
    }

    fn extend(&mut self, status: LineStatus, last: u64) {
        self.runs.pop_if(|(before, _)| *before == status);
        self.runs.push((status, last));
    }

    fn text(&self) -> String {
        let firsts = std::iter::once(1).chain(self.runs.iter().map(|(_, last)| last.saturating_add(1)));
        let rows = firsts.zip(&self.runs).map(|(first, &(status, last))| {
            let status = match status {
                LineStatus::Sent => "sent",
                LineStatus::Unknown => "may or may not have been stored",
                LineStatus::NotSent => "not sent",
            };
            match last {
                u64::MAX => format!("Lines from {first} on: {status}."),
                _ if first == last => format!("Line {first}: {status}."),
                _ => format!("Lines {first} to {last}: {status}."),
            }
        });
        rows.collect::<Vec<_>>().join("\n")
    }
}

fn status(error: Option<&Error>) -> LineStatus {
    match error {
        None => LineStatus::Sent,
        // 10 to 12 are RocketMQ's "stored, but not known to be safe".
        Some(Error::Refused(refusal)) if matches!(refusal.code, response::SYSTEM_ERROR | 10..=12) => {
            LineStatus::Unknown
        }
        Some(Error::Refused(_) | Error::Unreachable { .. }) => LineStatus::NotSent,
        Some(_) => LineStatus::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Refusal;

    #[test]
    fn every_line_has_one_status_even_when_a_later_batch_outlives_a_failed_one() {
        let refused = |code| Some(Error::Refused(Refusal::new(code, "")));
        let outcomes = [
            (3, None),
            (5, None),
            (6, refused(14)),
            (9, None),
            (11, refused(1)),
            (12, Some(Error::Lost("b".into()))),
            (u64::MAX, refused(13)),
        ];
        let mut report = Report::default();
        outcomes.iter().for_each(|(last, error)| report.extend(status(error.as_ref()), *last));
        assert_eq!(
            report.text(),
            "Lines 1 to 5: sent.\nLine 6: not sent.\nLines 7 to 9: sent.\n\
             Lines 10 to 12: may or may not have been stored.\nLines from 13 on: not sent."
        );
    }
}
