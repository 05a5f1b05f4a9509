//! What became of each line, for the report after a failure.

use super::input::Batch;
use crate::client::Error;
use crate::wire::code::response;

#[derive(Clone, Copy, PartialEq, Eq)]
enum LineStatus {
    Sent,
    Unknown,
    NotSent,
}

#[derive(Default)]
pub struct Report {
    sent: u64,
    /// Each fate with the last line that has it. There is more than one only among the bundles in flight at a failure.
    runs: Vec<(LineStatus, u64)>,
    failure: Option<anyhow::Error>,
}

impl Report {
    /// Bundles come in the order of the input.
    pub fn add(&mut self, batch: &Batch, error: Option<Error>) {
        let last = batch.messages.last().and_then(|(line, _)| *line).unwrap_or_default();
        self.extend(status(error.as_ref()), last);
        match error {
            // It lies before any bad line that the reader has found meanwhile.
            Some(error) if !self.failure.as_ref().is_some_and(|it| it.is::<Error>()) => {
                self.failure = Some(error.into())
            }
            Some(_) => {}
            None => self.sent += batch.messages.len() as u64,
        }
    }

    /// For a cause other than a failed send.
    pub fn stop(&mut self, cause: anyhow::Error) {
        self.failure.get_or_insert(cause);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// How many messages were sent. A failure is preceded, on standard error, by the fate of every line.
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
