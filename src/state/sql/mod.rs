//! SQL92 filters: conditions on the properties of a message, such as `region = 'eu' AND price > 10`.
//!
//! Clients do not filter again, so a filter must select all that it selects on RocketMQ, oddities included. A missing
//! property is NULL, logic has three values, and only TRUE selects. A property that meets a number is read as a number.
//!
//! RocketMQ skips the whole message when a property does not have the very type of the literal, as `1.5` in `a > 1`.
//! Here numbers of any form compare by value, and a property that is no number makes only its own comparison unknown.

mod evaluation;
mod lexer;
mod operators;
mod parser;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use evaluation::Evaluation;
pub use evaluation::Progress;

use super::effort::Effort;

/// How deep parentheses, NOT, signs and chained comparisons may go. It bounds every recursion over a filter.
pub const NESTING_MAX: usize = 64;
/// A filter that names no more properties than this keeps their values on the stack.
const SLOTS_INLINE: usize = 16;
/// The [`Effort`] of walking a filter, for each byte of its text.
const WALK_STEPS_PER_BYTE: usize = 32;
/// The [`Effort`] of comparing a property's name with one of those in the filter.
const NAME_STEPS: usize = 64;

/// A parsed SQL92 filter, as [`Filter`](super::filter::Filter) holds it. Clones share it, and two are equal if their
/// texts are.
#[derive(Clone)]
pub struct Selector(Arc<Parsed>);

/// What the clones of a [`Selector`] share.
struct Parsed {
    text: Box<str>,
    fingerprint: u64,
    /// The properties that the filter names, sorted by name.
    slots: Box<[(Box<str>, Slot)]>,
    root: Node,
}

impl Selector {
    pub fn parse(text: &str) -> Result<Selector, SyntaxError> {
        parser::parse(text).map(|parsed| Selector(Arc::new(parsed)))
    }

    /// A hash that, within one process, is the same for equal filters and differs for others.
    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    /// Whether the filter selects a message with these properties. If a name occurs twice, the last value counts.
    /// `None` means that the match has paused after a slice of effort: call again with the same properties and
    /// `progress`.
    pub fn matches<'a>(
        &self,
        properties: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        progress: &mut Progress,
        effort: &mut Effort,
    ) -> Option<bool> {
        let Parsed { text, slots, root, .. } = &*self.0;
        let values: &mut [_] = if slots.len() <= SLOTS_INLINE {
            &mut [None; SLOTS_INLINE]
        } else {
            &mut vec![None; slots.len()]
        };
        let name_steps = NAME_STEPS * (1 + slots.len().max(1).ilog2() as usize);
        for (name, value) in properties {
            effort.add(name_steps);
            if let Ok(found) = slots.binary_search_by(|(known, _)| known.as_bytes().cmp(name)) {
                values[slots[found].1.0 as usize] = Some(value);
            }
        }
        let mut evaluation = Evaluation::new(values, progress);
        let truth = root.truth(&mut evaluation);
        effort.add(text.len() * WALK_STEPS_PER_BYTE + evaluation.steps());
        if evaluation.is_paused { None } else { Some(truth == Some(true)) }
    }
}

/// The hash has a secret key, so that nobody can write two filters that collide.
fn fingerprint(text: &str) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(text)
}

impl PartialEq for Selector {
    fn eq(&self, other: &Selector) -> bool {
        self.0.text == other.0.text
    }
}

impl Eq for Selector {}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.0.text).finish()
    }
}

/// What is wrong with a filter, and at which character, counting from 1. It is one short line, whatever the filter.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SyntaxError(String);

impl SyntaxError {
    /// `at` is a byte offset into `text`. The position goes between `problem` and `detail`.
    fn new(text: &str, at: usize, problem: &str, detail: &str) -> SyntaxError {
        let position = text[..at].chars().count() + 1;
        SyntaxError(format!("{problem} at position {position}{detail}"))
    }
}

/// The index at which a property's value is kept during one match.
#[derive(Clone, Copy)]
struct Slot(u32);

/// One node of a filter's syntax tree.
enum Node {
    Constant(Scalar),
    Text(Box<str>),
    Property(Slot),
    Negate(Box<Node>),
    Not(Box<Node>),
    And(Box<[Node]>),
    Or(Box<[Node]>),
    Equal(Box<[Node; 2]>),
    Order(fn(Ordering) -> bool, Box<[Node; 2]>),
    /// The value, its lower bound and its upper bound.
    Between(Box<[Node; 3]>),
    /// The list is sorted.
    In(Slot, Box<[Box<str>]>),
    Search(Box<Search>),
}

// One byte of text can make a node, so this bounds the memory that a filter takes.
const _: () = assert!(size_of::<Node>() <= 24);

/// A `CONTAINS`, `STARTSWITH` or `ENDSWITH` test.
struct Search {
    subject: Node,
    place: Place,
    needle: Box<str>,
    is_negated: bool,
}

/// Where in the subject a [`Search`] looks for its needle.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Anywhere,
    Start,
    End,
}

/// Any value that is not text.
#[derive(Clone, Copy, PartialEq)]
enum Scalar {
    Null,
    Boolean(bool),
    Long(i64),
    Double(f64),
}
