//! Reads the JSON headers that stock clients write, several times faster than a general parser can.
//!
//! It knows only their shape: no white space, whole numbers, and one flat object of strings under `extFields`. On
//! anything else it gives up, and the general parser decides. So it only has to agree with that one where it succeeds.

use super::header::{Header, Language};

/// `None` leaves `header` in no particular state.
pub(super) fn decode(text: &str, header: &mut Header) -> Option<()> {
    // Fields point into this copy, unless they have escapes. Those are written out behind it.
    header.fields.text.push_str(text);
    let (mut input, mut has_code) = (Input { text, at: 0 }, false);
    input.expect(b'{')?;
    loop {
        let key = input.plain_string()?;
        input.expect(b':')?;
        match &text.as_bytes()[key] {
            b"code" => (header.code, has_code) = (input.number()?, true),
            b"version" => header.version = input.number()?,
            b"opaque" => header.opaque = input.number()?,
            b"flag" => header.flag = input.number()?,
            b"language" => header.language = Language::named(&text[input.plain_string()?]),
            b"remark" => header.remark.push_str(&text[input.plain_string()?]),
            b"serializeTypeCurrentRPC" => _ = input.plain_string()?,
            b"extFields" => input.fields(header)?,
            _ => return None,
        }
        match input.next()? {
            b',' => {}
            b'}' => return (has_code && input.at == text.len()).then_some(()),
            _ => return None,
        }
    }
}

struct Input<'a> {
    text: &'a str,
    at: usize,
}

impl Input<'_> {
    fn fields(&mut self, header: &mut Header) -> Option<()> {
        self.expect(b'{')?;
        if self.text.as_bytes().get(self.at) == Some(&b'}') {
            return self.expect(b'}');
        }
        loop {
            let key = self.plain_string()?;
            self.expect(b':')?;
            self.expect(b'"')?;
            let run = self.run();
            let value = match self.next()? {
                b'"' => run,
                b'\\' => self.unescape(run, &mut header.fields.text)?,
                _ => return None,
            };
            header.fields.push(key, value)?;
            match self.next()? {
                b',' => {}
                b'}' => return Some(()),
                _ => return None,
            }
        }
    }

    /// Appends the rest of a string to `out`, from just behind its first backslash, and returns where it lies there.
    fn unescape(&mut self, mut run: Range, out: &mut String) -> Option<Range> {
        let start = out.len();
        loop {
            out.push_str(&self.text[run]);
            out.push(match self.next()? {
                b'u' => {
                    let digits = self.text.as_bytes().get(self.at..self.at + 4)?;
                    self.at += 4;
                    let digit = |code, &digit: &u8| Some(code << 4 | char::from(digit).to_digit(16)?);
                    // Half of a surrogate pair is no `char`.
                    char::from_u32(digits.iter().try_fold(0, digit)?)?
                }
                plain @ (b'"' | b'\\' | b'/') => plain.into(),
                b'n' => '\n',
                b't' => '\t',
                _ => return None,
            });
            run = self.run();
            match self.next()? {
                b'\\' => {}
                b'"' => {
                    out.push_str(&self.text[run]);
                    return Some(start..out.len());
                }
                _ => return None,
            }
        }
    }

    #[inline(always)]
    fn plain_string(&mut self) -> Option<Range> {
        self.expect(b'"')?;
        let run = self.run();
        self.expect(b'"').map(|()| run)
    }

    /// Moves to the next quote, backslash or control character, eight bytes at a time.
    #[inline(always)]
    fn run(&mut self) -> Range {
        const ONES: u64 = u64::MAX / 255;
        let (bytes, start) = (self.text.as_bytes(), self.at);
        while let Some(&chunk) = bytes[self.at..].first_chunk() {
            // A borrow can mark a byte wrongly only above one that is marked rightly.
            let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
            let word = u64::from_le_bytes(chunk);
            let [quote, backslash] = [b'"', b'\\'].map(|byte| below(word ^ (ONES * u64::from(byte)), 1));
            match (quote | backslash | below(word, b' ')) & (ONES << 7) {
                0 => self.at += 8,
                marks => {
                    self.at += marks.trailing_zeros() as usize / 8;
                    return start..self.at;
                }
            }
        }
        self.at += bytes[self.at..]
            .iter()
            .take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\')
            .count();
        start..self.at
    }

    fn number(&mut self) -> Option<i32> {
        let rest = &self.text.as_bytes()[self.at..];
        let digits = &rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()];
        self.at += digits.len();
        match digits {
            [] | [b'0', _, ..] => None,
            _ => digits
                .iter()
                .try_fold(0i32, |number, digit| number.checked_mul(10)?.checked_add((digit - b'0').into())),
        }
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Option<()> {
        (self.next()? == byte).then_some(())
    }

    #[inline(always)]
    fn next(&mut self) -> Option<u8> {
        let byte = *self.text.as_bytes().get(self.at)?;
        self.at += 1;
        Some(byte)
    }
}

type Range = std::ops::Range<usize>;
