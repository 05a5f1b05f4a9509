//! Serves each message in a layout that its reader can parse.
//!
//! The layout has grown over RocketMQ's releases, and no client checks for parts that it does not know. One that meets
//! such a part crashes, or drops the rest of the answer and commits an offset beyond it.

use std::net::{Ipv4Addr, SocketAddr};

use super::compression::{inflate, is_falsely_flagged};
use super::properties::RETRY_TOPIC;
use super::{CODEC_LZ4, CODEC_MASK, CODEC_ZSTD, Draft, FLAG_COMPRESSED, Message, SHORT_TOPIC_BYTES_MAX};
use crate::message;
use crate::model::{ErrorKind, RequestError, names};

/// Leaves room in a frame for the messages that precede this one.
const INFLATED_BYTES_MAX: u64 = 12 << 20;
/// What it takes to inflate a byte, in the steps of [`Served::effort`].
const EFFORT_PER_BYTE: usize = 16;

/// The parts of the message layout that one client can parse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub has_ipv6_hosts: bool,
    pub has_zlib: bool,
    pub has_lz4_and_zstd: bool,
    pub topic_length: TopicLength,
    /// It reports a body that it cannot inflate, and goes on with the next message.
    pub survives_bad_bodies: bool,
}

/// How a client reads the length of a message's topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicLength {
    SignedByte,
    UnsignedByte,
    /// One byte or two, as the message's magic number says.
    ByMagic,
}

impl Layout {
    /// What every remoting client can parse.
    pub const OLDEST: Layout = Layout {
        has_ipv6_hosts: false,
        has_zlib: true,
        has_lz4_and_zstd: false,
        topic_length: TopicLength::SignedByte,
        survives_bad_bodies: false,
    };

    /// For a reader that can parse everything, so that no message has to be changed.
    pub const AS_STORED: Layout = Layout {
        has_ipv6_hosts: true,
        has_zlib: true,
        has_lz4_and_zstd: true,
        topic_length: TopicLength::ByMagic,
        survives_bad_bodies: true,
    };

    /// Refuses a topic whose messages the client could only get under another topic's name. Retry topics pass, because
    /// clients give those messages their first topic's name anyway.
    pub fn check_topic(self, topic: &str) -> Result<(), RequestError> {
        if self.can_name(topic.len()) || topic.starts_with(names::RETRY_PREFIX) {
            return Ok(());
        }
        Err(ErrorKind::Failed.because(format!(
            "this client cannot parse messages of topic {topic}, whose name is longer than \
             {SHORT_TOPIC_BYTES_MAX} bytes: use the kerolox command, or a Java client of release 5.1 or later"
        )))
    }

    /// Makes a stored message fit for the client. That fails only if its body has to be inflated, and cannot be.
    pub fn adapt<'a>(self, message: Message<'a>) -> Result<Served<'a>, RequestError> {
        let flag = message.system_flag();
        let knows_codec = match flag & CODEC_MASK {
            _ if flag & FLAG_COMPRESSED == 0 => true,
            CODEC_LZ4 | CODEC_ZSTD => self.has_lz4_and_zstd,
            _ => self.has_zlib,
        };
        let mut inflated = None;
        if !self.survives_bad_bodies && is_falsely_flagged(&message) {
            inflated = Some(message.body.to_vec());
        } else if !knows_codec {
            inflated = Some(inflate(&message, INFLATED_BYTES_MAX).map_err(|cause| {
                ErrorKind::Failed.because(format!(
                    "neither this client nor the broker can inflate the message at offset {}: {cause}",
                    message.place().queue_offset
                ))
            })?);
        }
        Ok(Served { message, layout: self, inflated })
    }

    fn can_name(self, topic_bytes: usize) -> bool {
        topic_bytes <= SHORT_TOPIC_BYTES_MAX || self.topic_length != TopicLength::SignedByte
    }

    /// An IPv6 address has no IPv4 form, so a client that knows only those gets 0.0.0.0 and the port.
    fn host(self, host: SocketAddr) -> SocketAddr {
        if host.is_ipv6() && !self.has_ipv6_hosts {
            (Ipv4Addr::UNSPECIFIED, host.port()).into()
        } else {
            host
        }
    }
}

/// A stored message that is ready to be written for one client.
pub struct Served<'a> {
    message: Message<'a>,
    layout: Layout,
    /// The body, if the client could not have inflated it.
    inflated: Option<Vec<u8>>,
}

impl Served<'_> {
    pub fn bytes_max(&self) -> usize {
        self.message.served_bytes_max() + self.inflated.as_ref().map_or(0, Vec::len)
    }

    /// The work that went into it, in steps of about a fifth of a nanosecond, as a filter counts its own.
    pub fn effort(&self) -> usize {
        self.inflated.as_ref().map_or(0, |body| body.len() * EFFORT_PER_BYTE)
    }

    /// Appends the message.
    pub fn write(&self, store_host: SocketAddr, out: &mut Vec<u8>) {
        let Served { message, layout, inflated } = self;
        let store_host = layout.host(store_host);
        let fits_host = layout.has_ipv6_hosts || !message.is_born_on_ipv6();
        let fits_topic =
            message.topic.len() <= SHORT_TOPIC_BYTES_MAX || layout.topic_length == TopicLength::ByMagic;
        if fits_host && fits_topic && inflated.is_none() {
            return message.serve(store_host, out);
        }

        let mut draft = message.draft();
        draft.born_host = layout.host(draft.born_host);
        if let Some(body) = inflated {
            draft.body = body;
            draft.system_flag &= !(FLAG_COMPRESSED | CODEC_MASK);
        }
        if !layout.can_name(draft.topic.len()) {
            draft.topic = short_topic(message, &draft);
        }
        let mut copy = Vec::new();
        draft.encode(&mut copy);
        message::place(&mut copy, message.place());
        let (start, copy) = (out.len(), Message::decode(&mut &copy[..]).expect("it was just encoded"));
        copy.serve(store_host, out);
        if layout.topic_length == TopicLength::UnsignedByte {
            message::shorten_topic_length(out, start);
        }
    }
}

/// Stands in for the name of a retry topic that is too long: the topic that the message was first sent to.
fn short_topic<'a>(message: &Message<'a>, draft: &Draft<'a>) -> &'a str {
    let first_topic = message.text(RETRY_TOPIC);
    let name = if first_topic.is_empty() { draft.topic } else { first_topic };
    &name[..name.floor_char_boundary(SHORT_TOPIC_BYTES_MAX)]
}
