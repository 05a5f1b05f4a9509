//! The grammar, and the checks on types that RocketMQ makes while parsing.
//!
//! ```text
//! or         = and {OR and}
//! and        = equality {AND equality}
//! equality   = comparison {("=" | "<>") comparison | IS [NOT] NULL}
//! comparison = unary {("<" | "<=" | ">" | ">=") unary | [NOT] predicate}
//! predicate  = BETWEEN unary AND unary | IN "(" string {"," string} ")" | (CONTAINS | STARTSWITH | ENDSWITH) string
//! unary      = ("+" | "-" | NOT) unary | "(" or ")" | literal | name
//! ```
//!
//! RocketMQ stops at the first token that does not fit and ignores the rest, so that `a LIKE 'x'` silently means `a`.
//! Here that is an error.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::lexer::{Lexer, Token};
use super::{NESTING_MAX, Node, Parsed, Scalar, Search, Slot, SyntaxError, fingerprint};

const QUOTED_CHARS_MAX: usize = 20;

type Result<T> = std::result::Result<T, SyntaxError>;

pub fn parse(text: &str) -> Result<Parsed> {
    let mut parser = Parser { lexer: Lexer::new(text)?, slots: BTreeMap::new(), depth: 0 };
    let term = parser.or()?;
    // The lexer leaves a comment on the last line alone, but here it cannot be two signs.
    if parser.lexer.token != Token::End && !parser.lexer.rest().starts_with("--") {
        return Err(parser.unexpected("an operator or the end"));
    }
    let root = parser.condition(term)?;
    let slots = parser.slots.into_iter().map(|(name, slot)| (name.into(), slot)).collect();
    Ok(Parsed { text: text.into(), fingerprint: fingerprint(text), slots, root })
}

/// A recursive-descent parser, with one method for each rule of the grammar.
struct Parser<'a> {
    lexer: Lexer<'a>,
    /// The properties that the filter has named so far.
    slots: BTreeMap<&'a str, Slot>,
    /// The parentheses and unary operators that are open.
    depth: usize,
}

/// A parsed part of the filter, with the byte at which it starts, for error messages.
struct Term {
    node: Node,
    start: usize,
    /// How many levels deep the term is. [`Parser::depth`] misses some, because a chain such as `a = b = c` nests its
    /// first operand deeper after that operand was parsed.
    nesting: usize,
}

impl Parser<'_> {
    fn or(&mut self) -> Result<Term> {
        self.list(Token::Or, Self::and, Node::Or)
    }

    fn and(&mut self) -> Result<Term> {
        self.list(Token::And, Self::equality, Node::And)
    }

    /// Keeps the operands side by side, so that their number costs no stack.
    fn list(
        &mut self,
        separator: Token,
        operand: fn(&mut Self) -> Result<Term>,
        join: fn(Box<[Node]>) -> Node,
    ) -> Result<Term> {
        let first = operand(self)?;
        if self.lexer.token != separator {
            return Ok(first);
        }
        let Term { start, mut nesting, .. } = first;
        let mut operands = vec![self.condition(first)?];
        while self.accept(separator)? {
            let next = operand(self)?;
            nesting = nesting.max(next.nesting);
            operands.push(self.condition(next)?);
        }
        Ok(Term { node: join(operands.into()), start, nesting })
    }

    fn equality(&mut self) -> Result<Term> {
        let starts_link = |token| matches!(token, Token::Equal | Token::NotEqual | Token::Is);
        self.chain(Self::comparison, starts_link, Self::equality_link)
    }

    fn comparison(&mut self) -> Result<Term> {
        let starts_link = |token| {
            order(token).is_some()
                || matches!(token, Token::Not | Token::Between | Token::In | Token::Search(_))
        };
        self.chain(Self::unary, starts_link, Self::comparison_link)
    }

    /// Each link takes all before it as its left operand, so each after the first is a level of nesting.
    fn chain(
        &mut self,
        first: fn(&mut Self) -> Result<Term>,
        starts_link: fn(Token) -> bool,
        link: fn(&mut Self, Term) -> Result<Term>,
    ) -> Result<Term> {
        let mut term = first(self)?;
        let mut is_chained = false;
        while starts_link(self.lexer.token) {
            if is_chained {
                term.nesting = self.deepen(term.nesting, self.lexer.start)?;
            }
            term = link(self, term)?;
            is_chained = true;
        }
        Ok(term)
    }

    fn equality_link(&mut self, left: Term) -> Result<Term> {
        let operator = self.take()?;
        if operator == Token::Is {
            let is_negated = self.accept(Token::Not)?;
            self.expect(Token::Constant(Scalar::Null), "NULL")?;
            let node = Node::Equal(Box::new([left.node, Node::Constant(Scalar::Null)]));
            return Ok(Term { node: not_if(is_negated, node), ..left });
        }
        let right = self.comparison()?;
        for side in [&left, &right] {
            if matches!(side.node, Node::Constant(Scalar::Null)) {
                let detail = " cannot be compared; use IS NULL or IS NOT NULL";
                return Err(self.error(side.start, "NULL", detail));
            }
        }
        if matches!(left.node, Node::Constant(Scalar::Boolean(_)))
            && (matches!(right.node, Node::Text(_)) || number(&right.node).is_some())
        {
            return Err(self.error(right.start, "the value", " cannot be compared with TRUE or FALSE"));
        }
        let node = not_if(operator == Token::NotEqual, Node::Equal(Box::new([left.node, right.node])));
        Ok(Term { node, start: left.start, nesting: left.nesting.max(right.nesting) })
    }

    fn comparison_link(&mut self, left: Term) -> Result<Term> {
        let Term { start, mut nesting, .. } = left;
        if let Some(holds) = order(self.lexer.token) {
            self.take()?;
            let (left, right) = (self.ordered(left)?, self.bound(&mut nesting)?);
            return Ok(Term { node: Node::Order(holds, Box::new([left, right])), start, nesting });
        }
        let is_negated = self.accept(Token::Not)?;
        let node = if self.accept(Token::Between)? {
            self.between(left, is_negated, &mut nesting)?
        } else if self.accept(Token::In)? {
            not_if(is_negated, self.in_list(left)?)
        } else if let Token::Search(place) = self.lexer.token {
            self.take()?;
            Node::Search(Box::new(Search { subject: left.node, place, needle: self.string()?, is_negated }))
        } else {
            return Err(self.unexpected("BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH"));
        };
        Ok(Term { node, start, nesting })
    }

    fn between(&mut self, left: Term, is_negated: bool, nesting: &mut usize) -> Result<Node> {
        let start = self.lexer.start;
        let (value, low) = (self.ordered(left)?, self.bound(nesting)?);
        self.expect(Token::And, "AND")?;
        let high = self.bound(nesting)?;
        // RocketMQ does not check NOT BETWEEN, or a bound with a minus sign, and what runs there must run here.
        if !is_negated
            && let (Some(low), Some(high)) = (number(&low), number(&high))
            && low.compare(high) == Some(Ordering::Greater)
        {
            return Err(self.error(start, "the lower bound", " is above the upper bound"));
        }
        Ok(not_if(is_negated, Node::Between(Box::new([value, low, high]))))
    }

    fn in_list(&mut self, left: Term) -> Result<Node> {
        let Node::Property(slot) = left.node else {
            return Err(self.error(left.start, "expected a property", ", as IN tests nothing else"));
        };
        self.expect(Token::Open, "\"(\"")?;
        let mut list = vec![self.string()?];
        while self.accept(Token::Comma)? {
            list.push(self.string()?);
        }
        self.expect(Token::Close, "\",\" or \")\"")?;
        list.sort_unstable();
        Ok(Node::In(slot, list.into()))
    }

    fn unary(&mut self) -> Result<Term> {
        let start = self.lexer.start;
        if !matches!(self.lexer.token, Token::Open | Token::Not | Token::Plus | Token::Minus) {
            return Ok(Term { node: self.leaf()?, start, nesting: 0 });
        }
        self.depth = self.deepen(self.depth, start)?;
        let operator = self.take()?;
        let inner = if operator == Token::Open { self.or() } else { self.unary() }?;
        self.depth -= 1;
        let nesting = self.deepen(inner.nesting, start)?;
        let node = match operator {
            Token::Open => self.expect(Token::Close, "an operator or \")\"").map(|()| inner.node)?,
            Token::Not => Node::Not(Box::new(self.condition(inner)?)),
            Token::Minus => Node::Negate(Box::new(inner.node)),
            _ => inner.node,
        };
        Ok(Term { node, start, nesting })
    }

    fn leaf(&mut self) -> Result<Node> {
        let node = match self.lexer.token {
            Token::Text => return self.string().map(Node::Text),
            Token::Constant(scalar) => Node::Constant(scalar),
            Token::Name => {
                let unused = Slot(self.slots.len() as u32);
                Node::Property(*self.slots.entry(self.lexer.spelling()).or_insert(unused))
            }
            _ => return Err(self.unexpected("a value")),
        };
        self.take()?;
        Ok(node)
    }

    fn string(&mut self) -> Result<Box<str>> {
        let quoted = self.lexer.spelling();
        self.expect(Token::Text, "a string in single quotes")?;
        Ok(quoted[1..quoted.len() - 1].replace("''", "'").into())
    }

    /// Parses what a value is ordered against, and raises `nesting` to cover it.
    fn bound(&mut self, nesting: &mut usize) -> Result<Node> {
        let term = self.unary()?;
        *nesting = term.nesting.max(*nesting);
        self.ordered(term)
    }

    fn ordered(&self, term: Term) -> Result<Node> {
        if matches!(term.node, Node::Property(_) | Node::Negate(_)) || number(&term.node).is_some() {
            return Ok(term.node);
        }
        let detail = match term.node {
            Node::Not(_) => "; to negate a comparison, write NOT (a > 1)",
            _ => ", as nothing else can be ordered",
        };
        Err(self.error(term.start, "expected a number or a property", detail))
    }

    fn condition(&self, term: Term) -> Result<Node> {
        if matches!(term.node, Node::Text(_) | Node::Negate(_)) || number(&term.node).is_some() {
            return Err(self.error(term.start, "expected a condition", ", but found only a value"));
        }
        Ok(term.node)
    }

    fn deepen(&self, levels: usize, at: usize) -> Result<usize> {
        if levels == NESTING_MAX {
            return Err(self.error(at, &format!("the filter is nested more than {NESTING_MAX} deep"), ""));
        }
        Ok(levels + 1)
    }

    fn take(&mut self) -> Result<Token> {
        let token = self.lexer.token;
        self.lexer.advance().map(|()| token)
    }

    fn accept(&mut self, token: Token) -> Result<bool> {
        if self.lexer.token == token { self.take().map(|_| true) } else { Ok(false) }
    }

    fn expect(&mut self, token: Token, wanted: &str) -> Result<()> {
        if self.accept(token)? { Ok(()) } else { Err(self.unexpected(wanted)) }
    }

    fn unexpected(&self, wanted: &str) -> SyntaxError {
        let spelling = self.lexer.spelling();
        let found = match spelling.char_indices().nth(QUOTED_CHARS_MAX) {
            _ if self.lexer.token == Token::End => "the end".to_owned(),
            Some((cut, _)) => format!("{:?}...", &spelling[..cut]),
            None => format!("{spelling:?}"),
        };
        let hint = match spelling {
            "!" if self.lexer.rest().starts_with("!=") => "; write <> instead of !=",
            "\"" => "; strings go in single quotes",
            _ if spelling.eq_ignore_ascii_case("LIKE") => "; use CONTAINS, STARTSWITH or ENDSWITH instead",
            _ => "",
        };
        self.error(self.lexer.start, &format!("expected {wanted}"), &format!(", but found {found}{hint}"))
    }

    fn error(&self, at: usize, problem: &str, detail: &str) -> SyntaxError {
        SyntaxError::new(self.lexer.text, at, problem, detail)
    }
}

fn order(token: Token) -> Option<fn(Ordering) -> bool> {
    match token {
        Token::Less => Some(Ordering::is_lt),
        Token::LessOrEqual => Some(Ordering::is_le),
        Token::Greater => Some(Ordering::is_gt),
        Token::GreaterOrEqual => Some(Ordering::is_ge),
        _ => None,
    }
}

fn number(node: &Node) -> Option<Scalar> {
    match node {
        Node::Constant(scalar @ (Scalar::Long(_) | Scalar::Double(_))) => Some(*scalar),
        _ => None,
    }
}

fn not_if(is_negated: bool, node: Node) -> Node {
    if is_negated { Node::Not(Box::new(node)) } else { node }
}
