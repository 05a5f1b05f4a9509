//! Splits the text of a filter into tokens, one at a time.

use super::{Place, Scalar, SyntaxError};

/// The kind of a token. [`Lexer::spelling`] has its text.
#[derive(Clone, Copy, PartialEq)]
pub enum Token {
    Name,
    Text,
    Constant(Scalar),
    Search(Place),
    And,
    Between,
    In,
    Is,
    Not,
    Or,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Plus,
    Minus,
    Open,
    Close,
    Comma,
    /// A character that starts no token.
    Stray,
    End,
}

const KEYWORDS: [(&str, Token); 12] = [
    ("AND", Token::And),
    ("BETWEEN", Token::Between),
    ("CONTAINS", Token::Search(Place::Anywhere)),
    ("ENDSWITH", Token::Search(Place::End)),
    ("FALSE", Token::Constant(Scalar::Boolean(false))),
    ("IN", Token::In),
    ("IS", Token::Is),
    ("NOT", Token::Not),
    ("NULL", Token::Constant(Scalar::Null)),
    ("OR", Token::Or),
    ("STARTSWITH", Token::Search(Place::Start)),
    ("TRUE", Token::Constant(Scalar::Boolean(true))),
];

/// A symbol comes before any shorter one that it starts with, so that the longest match wins.
const SYMBOLS: [(&str, Token); 11] = [
    ("<>", Token::NotEqual),
    ("<=", Token::LessOrEqual),
    (">=", Token::GreaterOrEqual),
    ("<", Token::Less),
    (">", Token::Greater),
    ("=", Token::Equal),
    ("+", Token::Plus),
    ("-", Token::Minus),
    ("(", Token::Open),
    (")", Token::Close),
    (",", Token::Comma),
];

/// The parser's cursor in the text of a filter. It always stands on one token.
pub struct Lexer<'a> {
    pub text: &'a str,
    /// The current token, which is `text[start..end]`.
    pub token: Token,
    pub start: usize,
    end: usize,
    /// Where the last line starts. Knowing it saves a search for a line break at each `--` on that line.
    last_line: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Result<Lexer<'a>, SyntaxError> {
        let last_line = text.rfind(['\n', '\r']).map_or(0, |at| at + 1);
        let mut lexer = Lexer { text, token: Token::End, start: 0, end: 0, last_line };
        lexer.advance()?;
        Ok(lexer)
    }

    pub fn spelling(&self) -> &'a str {
        &self.text[self.start..self.end]
    }

    /// The current token and all that follows it.
    pub fn rest(&self) -> &'a str {
        &self.text[self.start..]
    }

    pub fn advance(&mut self) -> Result<(), SyntaxError> {
        self.skip_blanks()?;
        let rest = self.rest();
        let (token, bytes) = match rest.as_bytes() {
            [] => (Token::End, 0),
            [b'\'', ..] => (Token::Text, self.text_bytes()?),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => self.number()?,
            [first, ..] if is_in_name(first) => {
                let word = &rest[..rest.bytes().take_while(is_in_name).count()];
                let keyword = KEYWORDS.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word));
                (keyword.map_or(Token::Name, |(_, token)| *token), word.len())
            }
            _ => match SYMBOLS.iter().find(|(symbol, _)| rest.starts_with(symbol)) {
                Some((symbol, token)) => (*token, symbol.len()),
                None => (Token::Stray, rest.ceil_char_boundary(1)),
            },
        };
        self.token = token;
        self.end = self.start + bytes;
        Ok(())
    }

    /// As in RocketMQ, `--` with no line break after it is two minus signs.
    fn skip_blanks(&mut self) -> Result<(), SyntaxError> {
        let mut rest = &self.text[self.end..];
        loop {
            rest = rest.trim_ascii_start();
            self.start = self.text.len() - rest.len();
            if let Some(comment) = rest.strip_prefix("/*") {
                rest = comment.split_once("*/").ok_or_else(|| self.error("the comment", " is not closed"))?.1;
            } else if self.start < self.last_line
                && let Some((_, after)) = rest.strip_prefix("--").and_then(|c| c.split_once(['\n', '\r']))
            {
                rest = after;
            } else {
                return Ok(());
            }
        }
    }

    fn text_bytes(&self) -> Result<usize, SyntaxError> {
        let (rest, mut bytes) = (self.rest(), 0);
        // A doubled quote looks like the end of one string and the start of the next.
        while let Some(inside) = rest[bytes..].strip_prefix('\'') {
            bytes += inside.find('\'').ok_or_else(|| self.error("the string", " is not closed"))? + 2;
        }
        Ok(bytes)
    }

    fn number(&self) -> Result<(Token, usize), SyntaxError> {
        let rest = self.rest();
        let digits_end = |from: usize| from + rest[from..].bytes().take_while(u8::is_ascii_digit).count();
        let whole = digits_end(0);
        let mut end = if rest[whole..].starts_with('.') { digits_end(whole + 1) } else { whole };
        match rest.as_bytes()[end..] {
            [b'e' | b'E', b'0'..=b'9', ..] => end = digits_end(end + 1),
            [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => end = digits_end(end + 2),
            _ => {}
        }
        let scalar = if end > whole {
            rest[..end].parse().ok().filter(|number: &f64| number.is_finite()).map(Scalar::Double)
        } else if matches!(rest.as_bytes(), [b'0', b'0'..=b'9' | b'x' | b'X', ..]) {
            return Err(self.error("the integer", " must be decimal, with no leading zero"));
        } else {
            // The suffix changes nothing.
            end += usize::from(rest[end..].starts_with(['l', 'L']));
            rest[..whole].parse().map(Scalar::Long).ok()
        };
        Ok((Token::Constant(scalar.ok_or_else(|| self.error("the number", " is too large"))?), end))
    }

    fn error(&self, problem: &str, detail: &str) -> SyntaxError {
        SyntaxError::new(self.text, self.start, problem, detail)
    }
}

fn is_in_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}
