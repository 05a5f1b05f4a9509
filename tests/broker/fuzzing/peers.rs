//! The peer port's messages. Each input is tried as it is, and under a right length and checksum.

use bytes::Bytes;
use kerolox::internals::cluster::{Greeting, Request};
use kerolox::internals::flush::{Item, Link, Message, check_frame};
use kerolox::internals::log::{Builder, Epoch, Geometry, Position, Stamp, TopicId, record};

const GEOMETRY: Geometry = Geometry { log_id: 7, segment_bytes: 1 << 20 };

pub fn messages(input: &[u8]) {
    let _ = (postcard::from_bytes::<Greeting>(input), postcard::from_bytes::<Request>(input));
    let length = (input.len() as u32 + 5).to_be_bytes();
    let wrapped = [&length[..], &[1], input, &crc32fast::hash(input).to_be_bytes()].concat();
    for stream in [input, &wrapped] {
        let mut link = Link::default();
        link.input.extend_from_slice(stream);
        while let Ok(Some(item)) = link.receive() {
            match item {
                Item::Frame(bytes) => _ = check_frame(bytes, &GEOMETRY, Position(0)),
                Item::Mend(_) => {}
                Item::Message(message) => {
                    let mut echo = Link::default();
                    echo.send(&message);
                    echo.input = sent(&echo)[..].into();
                    assert!(matches!(echo.receive(), Ok(Some(Item::Message(copy))) if copy == message));
                }
            }
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut records, mut link, start) = (Vec::new(), Link::default(), Position(0));
    record::build(&mut records, 9, TopicId(1), |out| out.push(1));
    let mut frame =
        Builder::new(GEOMETRY, Stamp { position: start, epoch: 1, durable: start }, records.len());
    frame.push_all(&records);
    link.send_frame(Bytes::clone(&frame.finish().bytes));
    link.send(&Message::Committed(Position(4096)));
    vec![
        sent(&link),
        postcard::to_stdvec(&Message::Seed { geometry: GEOMETRY, start, end: Position(1 << 20) }).unwrap(),
        postcard::to_stdvec(&[Epoch { number: 1, nonce: 2, start }][..]).unwrap(),
        postcard::to_stdvec(&Request::Report(Box::default(), Some(Default::default()))).unwrap(),
        postcard::to_stdvec(&Request::ReplaceVoter { old: "a".into(), new: "b".into() }).unwrap(),
    ]
}

fn sent(link: &Link) -> Vec<u8> {
    link.output().flatten().copied().collect()
}
