//! SQL92 filters: conditions on the properties of a message, such as `region = 'eu' AND price > 10`.
//!
//! Clients do not filter again, so a filter must select what it selects on RocketMQ, oddities included. A missing
//! property is NULL, logic has three values, and only TRUE selects. A property is converted to the type of the
//! literal that it meets; if that fails, evaluation stops and the message is not selected.

mod lexer;
mod parser;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// How deep parentheses, NOT, signs and chained comparisons may go. It bounds every recursion over a filter.
pub const NESTING_MAX: usize = 64;
/// A filter that names no more properties than this keeps their values on the stack.
const SLOTS_INLINE: usize = 16;

/// A parsed filter. Clones share it, and two are equal if their texts are.
#[derive(Clone)]
pub struct Selector(Arc<Parsed>);

struct Parsed {
    text: Box<str>,
    /// Sorted by name.
    slots: Box<[(Box<str>, Slot)]>,
    root: Node,
}

impl Selector {
    pub fn parse(text: &str) -> Result<Selector, SyntaxError> {
        parser::parse(text).map(|parsed| Selector(Arc::new(parsed)))
    }

    /// The last value under a name wins.
    pub fn matches<'a>(&self, properties: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> bool {
        let Parsed { slots, root, .. } = &*self.0;
        let values: &mut [_] = if slots.len() <= SLOTS_INLINE {
            &mut [None; SLOTS_INLINE]
        } else {
            &mut vec![None; slots.len()]
        };
        for (name, value) in properties {
            if let Ok(found) = slots.binary_search_by(|(known, _)| known.as_bytes().cmp(name)) {
                values[slots[found].1.index()] = Some(value);
            }
        }
        matches!(root.truth(values), Ok(Some(true)))
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Selector) -> bool {
        self.0.text == other.0.text
    }
}

impl Eq for Selector {}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Selector").field(&self.0.text).finish()
    }
}

/// What is wrong with a filter, and at which character, counting from 1. It is one short line, whatever the filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyntaxError(String);

impl SyntaxError {
    /// `at` is a byte offset into `text`. The position goes between `problem` and `detail`.
    fn new(text: &str, at: usize, problem: &str, detail: &str) -> SyntaxError {
        let position = text[..at].chars().count() + 1;
        SyntaxError(format!("{problem} at position {position}{detail}"))
    }
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SyntaxError {}

/// Where a property's value is kept during one match.
#[derive(Clone, Copy)]
struct Slot(u32);

impl Slot {
    fn index(self) -> usize {
        self.0 as usize
    }
}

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

struct Search {
    subject: Node,
    place: Place,
    needle: Box<str>,
    is_negated: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Anywhere,
    Start,
    End,
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Text(&'a [u8]),
    Scalar(Scalar),
}

#[derive(Clone, Copy, PartialEq)]
enum Scalar {
    Null,
    Boolean(bool),
    /// Apart from `Long`, because a property that meets one must fit in 32 bits too.
    Int(i32),
    Long(i64),
    Double(f64),
}

const NULL: Value<'_> = Value::Scalar(Scalar::Null);

/// A value could not be converted to the type that it is compared with.
struct Inconvertible;

/// `None` is the third truth value, unknown.
type Truth = Result<Option<bool>, Inconvertible>;

impl Node {
    fn value<'a>(&'a self, values: &[Option<&'a [u8]>]) -> Result<Value<'a>, Inconvertible> {
        Ok(match self {
            Node::Constant(scalar) => Value::Scalar(*scalar),
            Node::Text(text) => Value::Text(text.as_bytes()),
            Node::Property(slot) => values[slot.index()].map_or(NULL, Value::Text),
            Node::Negate(operand) => match operand.value(values)? {
                Value::Scalar(scalar) => Value::Scalar(scalar.negate()),
                Value::Text(_) => NULL,
            },
            _ => Value::Scalar(self.truth(values)?.map_or(Scalar::Null, Scalar::Boolean)),
        })
    }

    fn truth(&self, values: &[Option<&[u8]>]) -> Truth {
        match self {
            Node::Constant(Scalar::Boolean(truth)) => Ok(Some(*truth)),
            Node::Constant(_) | Node::Text(_) | Node::Negate(_) => Ok(None),
            // A property alone is never true, even if it reads "true".
            Node::Property(slot) => Ok(values[slot.index()].map(|_| false)),
            Node::Not(operand) => Ok(operand.truth(values)?.map(|truth| !truth)),
            Node::And(operands) => decide(false, operands.iter().map(|operand| operand.truth(values))),
            Node::Or(operands) => decide(true, operands.iter().map(|operand| operand.truth(values))),
            Node::Equal(pair) => equal(pair[0].value(values)?, pair[1].value(values)?),
            Node::Order(holds, pair) => pair[1].bounds(pair[0].value(values)?, *holds, values),
            Node::Between(operands) => {
                let [value, low, high] = &**operands;
                let value = value.value(values)?;
                let sides = [(low, Ordering::is_ge as fn(_) -> _), (high, Ordering::is_le)];
                decide(false, sides.into_iter().map(|(bound, holds)| bound.bounds(value, holds, values)))
            }
            Node::In(slot, list) => Ok(values[slot.index()]
                .map(|value| list.binary_search_by(|item| item.as_bytes().cmp(value)).is_ok())),
            Node::Search(search) if search.needle.is_empty() => Ok(Some(false)),
            Node::Search(search) => Ok(Some(search.holds(search.subject.value(values)?))),
        }
    }

    /// Orders `left` against this node, which is evaluated only if `left` is not NULL.
    fn bounds(&self, left: Value<'_>, holds: fn(Ordering) -> bool, values: &[Option<&[u8]>]) -> Truth {
        if left.is_null() {
            return Ok(None);
        }
        let right = self.value(values)?;
        if right.is_null() { Ok(None) } else { Ok(compare(left, right)?.map(holds)) }
    }
}

impl Search {
    /// Without text to search this is false, not unknown, whether negated or not.
    fn holds(&self, subject: Value<'_>) -> bool {
        let Value::Text(subject) = subject else { return false };
        let is_found = match self.place {
            // Searching as text takes linear time, which sliding a window over the bytes does not.
            Place::Anywhere => String::from_utf8_lossy(subject).contains(&*self.needle),
            Place::Start => subject.starts_with(self.needle.as_bytes()),
            Place::End => subject.ends_with(self.needle.as_bytes()),
        };
        is_found != self.is_negated
    }
}

impl Value<'_> {
    fn is_null(self) -> bool {
        matches!(self, Value::Scalar(Scalar::Null))
    }
}

impl Scalar {
    /// Literals have no sign, so none is the lowest integer and this cannot overflow.
    fn negate(self) -> Scalar {
        match self {
            Scalar::Int(number) => Scalar::Int(-number),
            Scalar::Long(number) => Scalar::Long(-number),
            Scalar::Double(number) => Scalar::Double(-number),
            Scalar::Null | Scalar::Boolean(_) => Scalar::Null,
        }
    }

    /// Reads `text` as a value of the same type as this one.
    fn convert(self, text: &[u8]) -> Result<Scalar, Inconvertible> {
        Ok(match self {
            Scalar::Null => Scalar::Null,
            Scalar::Boolean(_) => Scalar::Boolean(text.eq_ignore_ascii_case(b"true")),
            Scalar::Int(_) => Scalar::Int(number(text)?),
            Scalar::Long(_) => Scalar::Long(number(text)?),
            Scalar::Double(_) => Scalar::Double(double(text)?),
        })
    }

    /// `None` unless both are booleans or both are numbers. Doubles are in Java's order: -0 below 0, NaN on top.
    fn compare(self, other: Scalar) -> Option<Ordering> {
        match (self, other) {
            (Scalar::Int(left), _) => Scalar::Long(left.into()).compare(other),
            (_, Scalar::Int(right)) => self.compare(Scalar::Long(right.into())),
            (Scalar::Boolean(left), Scalar::Boolean(right)) => Some(left.cmp(&right)),
            (Scalar::Long(left), Scalar::Long(right)) => Some(left.cmp(&right)),
            (Scalar::Long(left), Scalar::Double(right)) => Some((left as f64).total_cmp(&right)),
            (Scalar::Double(left), Scalar::Long(right)) => Some(left.total_cmp(&(right as f64))),
            (Scalar::Double(left), Scalar::Double(right)) => Some(left.total_cmp(&right)),
            _ => None,
        }
    }
}

/// AND if `decisive` is false, OR if it is true. Operands after a decisive one are not evaluated, so cannot fail.
fn decide(decisive: bool, operands: impl Iterator<Item = Truth>) -> Truth {
    let mut outcome = Some(!decisive);
    for operand in operands {
        match operand? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => outcome = None,
        }
    }
    Ok(outcome)
}

/// Unlike in SQL, two NULLs are equal, and only a NULL on the left makes the outcome unknown.
fn equal(left: Value<'_>, right: Value<'_>) -> Truth {
    Ok(match (left, right) {
        _ if right.is_null() => Some(left.is_null()),
        _ if left.is_null() => None,
        (Value::Text(left), Value::Text(right)) => Some(left == right),
        _ => Some(compare(left, right)? == Some(Ordering::Equal)),
    })
}

fn compare(left: Value<'_>, right: Value<'_>) -> Result<Option<Ordering>, Inconvertible> {
    Ok(match (left, right) {
        (Value::Text(left), Value::Text(right)) => Some(double(left)?.total_cmp(&double(right)?)),
        (Value::Text(left), Value::Scalar(right)) => right.convert(left)?.compare(right),
        // RocketMQ converts text to a boolean only on the left: `a = TRUE` works, and `TRUE = a` fails.
        (Value::Scalar(Scalar::Boolean(_)), Value::Text(_)) => return Err(Inconvertible),
        (Value::Scalar(left), Value::Text(right)) => left.compare(left.convert(right)?),
        (Value::Scalar(left), Value::Scalar(right)) => left.compare(right),
    })
}

fn number<T: FromStr>(text: &[u8]) -> Result<T, Inconvertible> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or(Inconvertible)
}

/// Reads the decimal forms that Java does: padding and a type suffix are allowed, and `inf` and `nan` are not.
fn double(text: &[u8]) -> Result<f64, Inconvertible> {
    let text = str::from_utf8(text).map_err(|_| Inconvertible)?.trim_matches(|c| c <= ' ');
    match text.strip_prefix(['+', '-']).unwrap_or(text).as_bytes() {
        // The sign of `f64::NAN` is not specified, and decides its place in the order.
        b"NaN" => Ok(f64::NAN.abs()),
        b"Infinity" | [b'0'..=b'9' | b'.', ..] => {
            text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text).parse().map_err(|_| Inconvertible)
        }
        _ => Err(Inconvertible),
    }
}
