//! What each operator of a filter means. The rules follow RocketMQ's, which differ from SQL's where a comment says so.

use std::cmp::Ordering;

use super::evaluation::{Evaluation, Number};
use super::{Node, Place, Scalar, Search};

/// What a node evaluates to. A property's value is text until it is compared with something else.
#[derive(Clone, Copy)]
enum Value<'a> {
    Text(&'a [u8]),
    Scalar(Scalar),
}

const NULL: Value<'_> = Value::Scalar(Scalar::Null);

/// `None` is the third truth value, unknown.
type Truth = Option<bool>;

impl Node {
    fn value<'a>(&'a self, walk: &mut Evaluation<'a>) -> Value<'a> {
        match self {
            Node::Constant(scalar) => Value::Scalar(*scalar),
            Node::Text(text) => Value::Text(text.as_bytes()),
            Node::Property(slot) => walk.property(*slot).map_or(NULL, Value::Text),
            Node::Negate(operand) => match operand.value(walk) {
                Value::Scalar(scalar) => Value::Scalar(scalar.negate()),
                Value::Text(_) => NULL,
            },
            _ => Value::Scalar(self.truth(walk).map_or(Scalar::Null, Scalar::Boolean)),
        }
    }

    pub(super) fn truth<'a>(&'a self, walk: &mut Evaluation<'a>) -> Truth {
        match self {
            Node::Constant(Scalar::Boolean(truth)) => Some(*truth),
            Node::Constant(_) | Node::Text(_) | Node::Negate(_) => None,
            // A property alone is never true, even if it reads "true".
            Node::Property(slot) => walk.property(*slot).map(|_| false),
            Node::Not(operand) => operand.truth(walk).map(|truth| !truth),
            Node::And(operands) => decide(false, operands.iter().map(|operand| operand.truth(walk))),
            Node::Or(operands) => decide(true, operands.iter().map(|operand| operand.truth(walk))),
            Node::Equal(pair) => equal(pair[0].value(walk), pair[1].value(walk), walk),
            Node::Order(holds, pair) => order(pair[0].value(walk), pair[1].value(walk), walk).map(holds),
            Node::Between(operands) => {
                let [value, low, high] = &**operands;
                let value = value.value(walk);
                let sides = [(low, Ordering::is_ge as fn(_) -> _), (high, Ordering::is_le)];
                let truths =
                    sides.into_iter().map(|(bound, holds)| order(value, bound.value(walk), walk).map(holds));
                decide(false, truths)
            }
            Node::In(slot, list) => {
                let value = walk.property(*slot)?;
                Some(list.binary_search_by(|item| item.as_bytes().cmp(value)).is_ok())
            }
            Node::Search(search) if search.needle.is_empty() => Some(false),
            Node::Search(search) => Some(search.holds(search.subject.value(walk), walk)),
        }
    }
}

impl Search {
    /// Without text to search this is false, not unknown, whether negated or not.
    fn holds(&self, subject: Value, walk: &mut Evaluation) -> bool {
        let Value::Text(subject) = subject else { return false };
        let is_found = match self.place {
            Place::Anywhere => walk.contains(subject, &self.needle),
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
            Scalar::Long(number) => Scalar::Long(-number),
            Scalar::Double(number) => Scalar::Double(-number),
            Scalar::Null | Scalar::Boolean(_) => Scalar::Null,
        }
    }

    /// Reads `text` as a value that can be compared with this one, if it is one.
    fn convert(self, text: &[u8], walk: &mut Evaluation) -> Option<Scalar> {
        match self {
            Scalar::Null => None,
            Scalar::Boolean(_) => Some(Scalar::Boolean(text.eq_ignore_ascii_case(b"true"))),
            Scalar::Long(_) => walk.number(text, Number::Long).or_else(|| walk.number(text, Number::Double)),
            Scalar::Double(_) => {
                walk.number(text, Number::Double).or_else(|| walk.number(text, Number::Long))
            }
        }
    }

    /// `None` unless both are booleans or both are numbers. Doubles are in Java's order: -0 below 0, NaN on top.
    pub(super) fn compare(self, other: Scalar) -> Option<Ordering> {
        match (self, other) {
            (Scalar::Boolean(left), Scalar::Boolean(right)) => Some(left.cmp(&right)),
            (Scalar::Long(left), Scalar::Long(right)) => Some(left.cmp(&right)),
            (Scalar::Long(left), Scalar::Double(right)) => Some((left as f64).total_cmp(&right)),
            (Scalar::Double(left), Scalar::Long(right)) => Some(left.total_cmp(&(right as f64))),
            (Scalar::Double(left), Scalar::Double(right)) => Some(left.total_cmp(&right)),
            _ => None,
        }
    }
}

/// `AND` if `decisive` is false, `OR` if it is true. Operands after the first that equals `decisive` are not evaluated.
fn decide(decisive: bool, operands: impl Iterator<Item = Truth>) -> Truth {
    let mut outcome = Some(!decisive);
    for operand in operands {
        match operand {
            Some(truth) if truth == decisive => return Some(decisive),
            Some(_) => {}
            None => outcome = None,
        }
    }
    outcome
}

/// Unlike in SQL, two NULLs are equal, and only a NULL on the left makes the outcome unknown.
fn equal(left: Value, right: Value, walk: &mut Evaluation) -> Truth {
    match (left, right) {
        _ if right.is_null() => Some(left.is_null()),
        _ if left.is_null() => None,
        (Value::Text(left), Value::Text(right)) => Some(walk.are_equal(left, right)),
        (Value::Scalar(left), Value::Scalar(right)) => Some(left.compare(right) == Some(Ordering::Equal)),
        _ => order(left, right, walk).map(Ordering::is_eq),
    }
}

/// `None` if either is NULL, or if the two cannot be compared.
fn order(left: Value, right: Value, walk: &mut Evaluation) -> Option<Ordering> {
    match (left, right) {
        (Value::Text(left), Value::Text(right)) => {
            walk.number(left, Number::Double)?.compare(walk.number(right, Number::Double)?)
        }
        (Value::Text(left), Value::Scalar(right)) => right.convert(left, walk)?.compare(right),
        (Value::Scalar(left), Value::Text(right)) => left.compare(left.convert(right, walk)?),
        (Value::Scalar(left), Value::Scalar(right)) => left.compare(right),
    }
}
