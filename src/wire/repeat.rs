//! Decodes a stream of headers. A producer's next header mostly differs from its last only in digits and ids of the
//! same length, so every field lies where it did. Checking for that costs a third of a parse.

use super::frame::{Encoding, PREFIX_BYTES, Prefix};
use super::header::{Header, HeaderError, fast_json};

/// Decodes the headers of one connection, and keeps the last one to compare the next with. Its result always equals
/// that of [`Header::decode`].
#[derive(Default)]
pub struct Decoder {
    header: Header,
    /// For each byte of the last header, whether it may change. Empty until it is needed.
    is_free: Vec<bool>,
}

impl Decoder {
    /// As [`Header::decode`].
    pub fn decode(&mut self, prefix: Prefix, frame: &[u8]) -> Result<&Header, HeaderError> {
        let bytes = &frame[PREFIX_BYTES..prefix.header_end];
        if prefix.encoding != Encoding::Json || self.repeat(bytes).is_none() {
            self.is_free.clear();
            self.header.decode(prefix, frame)?;
        }
        Ok(&self.header)
    }

    fn repeat(&mut self, bytes: &[u8]) -> Option<()> {
        let Header { opaque, fields, spans, .. } = &mut self.header;
        if spans.len != Some(bytes.len()) {
            return None;
        }
        if self.is_free.is_empty() {
            self.is_free.resize(bytes.len(), false);
            let plain = fields.values().filter(|value| value.end <= bytes.len());
            for run in plain.chain(spans.pieces.iter().map(|(run, _)| run)).chain(&spans.opaque) {
                self.is_free[run.clone()].fill(true);
            }
        }
        // With no early exit this is vectorised.
        let triples = bytes.iter().zip(fields.text.as_bytes()).zip(&self.is_free);
        let differs = triples.fold(false, |any, ((&new, &old), &is_free)| {
            any | (new != old) & (!is_free | (new < b' ') | (new == b'"') | (new == b'\\'))
        });
        let text = str::from_utf8(bytes).ok().filter(|_| !differs)?;
        if let Some(digits) = &spans.opaque {
            *opaque = fast_json::number(&text[digits.clone()])?;
        }
        fields.text.clear();
        fields.text.push_str(text);
        for (run, escaped) in &spans.pieces {
            fields.text.push_str(&text[run.clone()]);
            if let Some(escaped) = *escaped {
                fields.text.push(escaped);
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_reads_the_same_whatever_came_before_it() {
        let stock = r#"{"code":310,"extFields":{"a":"gr","e":"3","i":"KEYS\u0001é \"\\\u0002W\u0001t","long":"x\ny"},"flag":0,"language":"GO","opaque":2147483647,"remark":"r"}"#;
        let view = |it: &Header| {
            let fields: Vec<_> = it.fields.iter().collect();
            format!("{:?}", (it.code, it.version, it.opaque, it.flag, it.language, &it.remark, fields))
        };
        let (mut decoder, mut rng, mut repeats) = (Decoder::default(), fastrand::Rng::with_seed(1), 0);
        for round in 0..40_000 {
            let mut frame = [&[0; PREFIX_BYTES], stock.as_bytes()].concat();
            for _ in 0..round % 2 * rng.usize(1..3) {
                let at = rng.usize(PREFIX_BYTES..frame.len());
                frame[at] = *rng.choice(b"\"\\{}:,0189-un \n\x01\x7f\xc3\xa9").unwrap();
            }
            let (end, mut alone) = (frame.len(), Header::default());
            let prefix = Prefix { encoding: Encoding::Json, header_end: end, frame_end: end };
            let expected = alone.decode(prefix, &frame).ok().map(|()| view(&alone));
            assert_eq!(decoder.decode(prefix, &frame).ok().map(view), expected, "{}", frame.escape_ascii());
            repeats += usize::from(!decoder.is_free.is_empty());
        }
        assert!(repeats > 1000, "{repeats}");
    }
}
