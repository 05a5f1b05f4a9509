//! The parts of a match whose cost grows with the length of a property, and how a match is paused between them.
//!
//! One filter can search the same 32 KiB a thousand times. So the outcome of each such operation is recorded, and after
//! a slice of effort no more are begun. The next call walks the filter from its start again. It meets the same
//! operations in the same order, and takes their outcomes from the record until it is where the last call stopped.

use memchr::memmem;
use rustc_hash::FxHashMap;

use super::{Scalar, Slot};
use crate::model::java;
use crate::state::effort::Effort;

/// Searching or comparing a text up to this long costs no more than the rest of its node.
const SHORT_TEXT_BYTES: usize = 64;
/// A number with more digits than this can need arithmetic of hundreds of digits to be rounded.
const SHORT_NUMBER_BYTES: usize = 19;

// What each operation takes at worst, in the steps of `Effort`.
const SEARCH_STEPS_PER_BYTE: usize = 16;
const LOSSY_SEARCH_STEPS_PER_BYTE: usize = 96;
const NUMBER_STEPS_PER_BYTE: usize = 64;
const ROUNDING_STEPS: usize = 64 << 10;

/// How far the match of one filter against one message has come. It is valid for no other filter or message.
#[derive(Default)]
pub struct Progress {
    /// The outcomes of the costly operations so far, in order. There are at most two for each comparison in the filter.
    outcomes: Vec<Scalar>,
}

/// The two ways to read a text as a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Number {
    Long,
    Double,
}

/// One walk over a filter's tree for one message. It holds the message's properties, does the costly operations for the
/// operators, and counts their effort.
pub(super) struct Evaluation<'a> {
    /// The value of each property that the filter names, by [`Slot`].
    values: &'a [Option<&'a [u8]>],
    progress: &'a mut Progress,
    /// How many of the recorded outcomes this walk has passed.
    passed: usize,
    /// The long texts that have been read as numbers, by their addresses.
    numbers: FxHashMap<(*const u8, Number), Scalar>,
    /// What the recorded operations of this walk have taken. Only this can pause it, so every walk makes progress.
    recorded_effort: Effort,
    other_effort: Effort,
    /// An operation has been left out, so the result of this walk means nothing.
    pub is_paused: bool,
}

impl<'a> Evaluation<'a> {
    pub fn new(values: &'a [Option<&'a [u8]>], progress: &'a mut Progress) -> Evaluation<'a> {
        let (numbers, recorded_effort, other_effort) = Default::default();
        Evaluation { values, progress, passed: 0, numbers, recorded_effort, other_effort, is_paused: false }
    }

    pub fn steps(&self) -> usize {
        self.recorded_effort.steps() + self.other_effort.steps()
    }

    pub fn property(&self, slot: Slot) -> Option<&'a [u8]> {
        self.values[slot.0 as usize]
    }

    pub fn are_equal(&mut self, left: &[u8], right: &[u8]) -> bool {
        if left.len() != right.len() || left.len() <= SHORT_TEXT_BYTES {
            return left == right;
        }
        self.record(left.len(), || Scalar::Boolean(left == right)) == Scalar::Boolean(true)
    }

    /// Bytes that are not UTF-8 read as U+FFFD, which matters only to a needle that has that character.
    pub fn contains(&mut self, subject: &[u8], needle: &str) -> bool {
        let is_lossy = needle.contains(char::REPLACEMENT_CHARACTER);
        let search = || {
            if is_lossy {
                String::from_utf8_lossy(subject).contains(needle)
            } else {
                memmem::find(subject, needle.as_bytes()).is_some()
            }
        };
        let steps =
            subject.len() * if is_lossy { LOSSY_SEARCH_STEPS_PER_BYTE } else { SEARCH_STEPS_PER_BYTE };
        if subject.len() <= SHORT_TEXT_BYTES {
            self.other_effort.add(steps);
            return search();
        }
        self.record(steps, || Scalar::Boolean(search())) == Scalar::Boolean(true)
    }

    /// `None` if the text is no such number.
    pub fn number(&mut self, text: &[u8], kind: Number) -> Option<Scalar> {
        let steps = text.len() * NUMBER_STEPS_PER_BYTE;
        if text.len() <= SHORT_NUMBER_BYTES {
            self.other_effort.add(steps);
            return parse(text, kind);
        }
        let key = (text.as_ptr(), kind);
        let number = match self.numbers.get(&key) {
            Some(&number) => number,
            None => {
                let rounding_steps = if kind == Number::Double { ROUNDING_STEPS } else { 0 };
                let number =
                    self.record(steps + rounding_steps, || parse(text, kind).unwrap_or(Scalar::Null));
                self.numbers.insert(key, number);
                number
            }
        };
        if number == Scalar::Null { None } else { Some(number) }
    }

    /// Carries out a costly operation, unless an earlier walk has done so or this one must pause.
    fn record(&mut self, steps: usize, operation: impl FnOnce() -> Scalar) -> Scalar {
        if self.passed == self.progress.outcomes.len() {
            if self.recorded_effort.fills_slice() {
                self.is_paused = true;
                return Scalar::Null;
            }
            self.recorded_effort.add(steps);
            self.progress.outcomes.push(operation());
        }
        self.passed += 1;
        self.progress.outcomes[self.passed - 1]
    }
}

fn parse(text: &[u8], kind: Number) -> Option<Scalar> {
    let text = str::from_utf8(text).ok()?;
    match kind {
        Number::Long => java::parse_long(text).map(Scalar::Long),
        Number::Double => java::parse_double(text).map(Scalar::Double),
    }
}
