//! Encodes a send once. Each request is a copy in which only the `opaque`, the queue, the time and the ids change.

use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;

use super::id::{ID_BYTES, MessageId};
use crate::bench::Workload;
use crate::client::{Envelope, Queue};
use crate::message::properties;
use crate::message::send::Item;
use crate::wire::Command;
use crate::wire::frame::PREFIX_BYTES;

/// A request's `opaque` is this plus its slot, so that it always has the same length.
pub const OPAQUE_BASE: i32 = 10_000_000;
const OPAQUE_DIGITS: usize = 8;
const TIME_DIGITS: usize = 13;
const QUEUE_DIGITS_MAX: u32 = 10;
const BLANK_ID: &str = "--------------------------------";

/// What follows the header: one message's body, or a batch of messages.
pub struct Payload {
    bytes: Vec<u8>,
    /// Where each message of a batch has its id.
    ids_at: Vec<usize>,
}

impl Payload {
    pub fn new(body: &[u8], batch: u32) -> Payload {
        if batch == 1 {
            return Payload { bytes: body.to_vec(), ids_at: Vec::new() };
        }
        let mut entry = Vec::new();
        Item { user_flag: 0, body, properties: blank_properties(true).as_bytes() }.pack(&mut entry);
        assert_eq!(entry.len(), Workload::BATCH_ENTRY_BYTES + body.len());
        let id_at = memmem::rfind(&entry, BLANK_ID.as_bytes()).expect("an entry has an id");
        let ids_at = (0..batch as usize).map(|index| index * entry.len() + id_at).collect();
        Payload { bytes: entry.repeat(batch as usize), ids_at }
    }
}

/// A ready-made send to one topic on one broker, which the producer copies and patches.
pub struct Template {
    /// One header for each number of digits that a queue's id can have.
    headers: Vec<HeaderTemplate>,
    payload: Arc<Payload>,
}

/// A frame's prefix and header, and the places in it that change.
struct HeaderTemplate {
    bytes: Vec<u8>,
    opaque: Range<usize>,
    queue: Range<usize>,
    born: Range<usize>,
    id_at: usize,
}

impl Template {
    /// The template serves every queue of `queue`'s topic on its broker.
    pub fn new(queue: &Queue, payload: Arc<Payload>) -> Template {
        let samples = (0..QUEUE_DIGITS_MAX).map(|zeros| Queue { id: 10u32.pow(zeros), ..queue.clone() });
        Template { headers: samples.map(|sample| HeaderTemplate::new(&sample, &payload)).collect(), payload }
    }

    /// Appends one send to `out`. The messages of a batch are numbered upwards from `id`.
    pub fn push(&self, out: &mut Vec<u8>, slot: usize, queue: u32, born_ms: i64, id: MessageId) {
        let head = &self.headers[queue.checked_ilog10().unwrap_or(0) as usize];
        let start = out.len();
        out.extend_from_slice(&head.bytes);
        out.extend_from_slice(&self.payload.bytes);
        let (header, payload) = out[start..].split_at_mut(head.bytes.len());
        write_decimal(&mut header[head.opaque.clone()], OPAQUE_BASE as u64 + slot as u64);
        write_decimal(&mut header[head.queue.clone()], queue.into());
        write_decimal(&mut header[head.born.clone()], born_ms as u64);
        id.write(&mut header[head.id_at..]);
        for (number, &at) in (id.number..).zip(&self.payload.ids_at) {
            MessageId { number, ..id }.write(&mut payload[at..]);
        }
    }
}

impl HeaderTemplate {
    /// Encodes a send to `queue`, which leaves room for any queue id with as many digits.
    fn new(queue: &Queue, payload: &Payload) -> HeaderTemplate {
        let is_batch = !payload.ids_at.is_empty();
        let properties = blank_properties(!is_batch);
        let born_ms = 10i64.pow(TIME_DIGITS as u32 - 1);
        let envelope = Envelope { is_batch, ..Envelope::new("kerolox-bench", &properties, b"", born_ms) };
        let mut bytes = Vec::new();
        envelope.encode(Command::request(&mut bytes, envelope.code(), OPAQUE_BASE), queue);
        let length = (bytes.len() - 4 + payload.bytes.len()) as u32;
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        // A key with its quotes cannot occur inside a name, where quotes are escaped.
        let after = |key: &str, length: usize| {
            let found = memmem::find(&bytes[PREFIX_BYTES..], key.as_bytes()).expect("it was just written");
            let start = PREFIX_BYTES + found + key.len();
            start..start + length
        };
        HeaderTemplate {
            opaque: after(r#""opaque":"#, OPAQUE_DIGITS),
            queue: after(r#""e":""#, queue.id.to_string().len()),
            born: after(r#""g":""#, TIME_DIGITS),
            id_at: after(r#""i":"UNIQ_KEY\u0001"#, ID_BYTES).start,
            bytes,
        }
    }
}

/// Returns a message's properties, with a blank id first. A batch's own header has no tag.
fn blank_properties(has_tag: bool) -> String {
    let mut text = Vec::new();
    properties::push(&mut text, properties::UNIQUE_KEY, BLANK_ID.as_bytes());
    properties::push(&mut text, b"WAIT", b"true");
    if has_tag {
        properties::push(&mut text, properties::TAGS, b"bench");
    }
    String::from_utf8(text).expect("it is ASCII")
}

fn write_decimal(digits: &mut [u8], mut number: u64) {
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::wire::frame::Prefix;
    use crate::wire::header::Header;

    #[test]
    fn a_patched_frame_has_the_fields_of_a_java_send() {
        let first = Queue { topic: "t".into(), broker: "b".into(), address: String::new(), id: 0 };
        let template = Template::new(&first, Arc::new(Payload::new(b"body", 1)));
        let id = MessageId { run: 0xAB, planned: Duration::from_micros(0x123), number: 9 };
        for queue in [0, 9, 10, 9999, u32::MAX] {
            let (mut out, mut header) = (b"earlier".to_vec(), Header::default());
            template.push(&mut out, 999_999, queue, 1_700_000_000_123, id);
            let frame = &out[7..];
            let prefix = Prefix::decode(frame).unwrap().unwrap();
            header.decode(prefix, frame).unwrap();
            assert_eq!((header.code, header.opaque, prefix.frame_end), (310, 10_999_999, frame.len()));
            assert_eq!(&frame[prefix.header_end..], b"body");
            let fields: Vec<_> = header.fields.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let expected = format!(
                "a=kerolox-bench b=t c=TBW102 d=4 e={queue} f=0 g=1700000000123 h=0 \
                 i=UNIQ_KEY\x01000000AB000000000123000000000009\x02WAIT\x01true\x02TAGS\x01bench\x02 \
                 j=0 k=false m=false n=b"
            );
            assert_eq!(fields.join(" "), expected);
        }
        assert_eq!(MessageId::parse(b"000000AB000000000123000000000009"), Some(id));
    }
}
