//! The peer port's protocol: a greeting, and then either requests with their answers or a replication link.
//!
//! ```text
//! "KRXP", or "KRXS" if proofs of the secret follow | u32 protocol version | a message with the Greeting
//! message: u32 length | u32 checksum | the postcard encoding
//! ```
//!
//! A reader ignores what follows the fields that it knows. So a release can add fields at the end of a message, and
//! still share a cluster with older ones. With a secret the greeting cannot grow, because the proofs cover its exact bytes.

use std::io;

use openraft::raft::{AppendEntriesRequest, InstallSnapshotRequest, VoteRequest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::store::Types;
use crate::cluster::report::{Extension, Report};
use crate::cluster::values::Key;
use crate::model::excerpt;

const PLAIN_MAGIC: &[u8; 4] = b"KRXP";
const SECRET_MAGIC: &[u8; 4] = b"KRXS";
const PROTOCOL_VERSION: u32 = 1;
const MESSAGE_BYTES_MAX: u32 = 1 << 20;
/// A greeting is read before its sender has proved anything.
const GREETING_BYTES_MAX: u64 = 1 << 10;

/// The first message on a connection: which cluster the caller is in, and whether it comes to copy the log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub cluster: String,
    pub is_replica: bool,
}

/// A greeting and what may follow it: the address of the node that the caller wants, unless any will do.
#[derive(Deserialize)]
struct Addressed(Greeting, #[serde(deserialize_with = "read_trailing")] Option<String>);

/// Who has answered a report. It follows the view, and the first release leaves it out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answerer {
    /// The address in its own reports.
    pub address: String,
    /// Its host name and port, if it runs under an IP address and has a name too.
    pub name: Option<String>,
    pub raft_id: u64,
    pub incarnation: u64,
    /// How long a write of its `raft` file typically takes.
    pub write_ms: u64,
}

/// What one node asks of another's controller. The order of the variants is part of the protocol.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Report(Box<Report>, #[serde(deserialize_with = "read_trailing")] Option<Extension>),
    /// These three name the Raft node that they are for, since an address can pass to another.
    Append(u64, AppendEntriesRequest<Types>),
    Vote(u64, VoteRequest<u64>),
    Snapshot(u64, InstallSnapshotRequest<Types>),
    /// To the primary of this epoch.
    Resign(u64),
    /// To the leader.
    ReplaceVoter {
        old: String,
        new: String,
    },
    /// Asks for the next page of the name server's keys and values. It goes only to a node that reports their digest.
    Values {
        after: Option<Key>,
    },
    /// Asks for the node's [`Answerer`], and changes nothing. The first release ends the connection.
    Identify,
    /// Like `Resign`, with the peer address of the successor. The first release ends the connection.
    ResignFor(u64, String),
}

impl Greeting {
    pub fn encode(&self, has_secret: bool) -> Vec<u8> {
        let magic = if has_secret { SECRET_MAGIC } else { PLAIN_MAGIC };
        [magic, &PROTOCOL_VERSION.to_be_bytes(), &encode(self)[..]].concat()
    }

    /// A greeting without a secret, which only the node at `callee` will accept. With a secret, the proofs see to that.
    pub fn encode_for(&self, callee: &str) -> Vec<u8> {
        [PLAIN_MAGIC, &PROTOCOL_VERSION.to_be_bytes(), &encode(&(self, Some(callee)))[..]].concat()
    }

    /// Reads no further than the greeting's end. Returns the callee too, if the greeting names one.
    pub async fn read(
        stream: &mut (impl AsyncRead + Unpin),
        cluster: &str,
        has_secret: bool,
    ) -> io::Result<(Greeting, Option<String>)> {
        let refuse = |cause: String| Err(io::Error::other(cause));
        let mut magic = [0; 4];
        stream.read_exact(&mut magic).await?;
        if magic != *PLAIN_MAGIC && magic != *SECRET_MAGIC {
            return refuse("it is no Kerolox peer".into());
        }
        let version = stream.read_u32().await?;
        if version != PROTOCOL_VERSION {
            return refuse(format!("it speaks peer protocol {version}, and we speak {PROTOCOL_VERSION}"));
        } else if has_secret && magic != *SECRET_MAGIC {
            return refuse("it has no peer secret, and we have one".into());
        } else if !has_secret && magic == *SECRET_MAGIC {
            return refuse("it has a peer secret, and we have none".into());
        }
        let Addressed(greeting, callee) = read(&mut stream.take(GREETING_BYTES_MAX)).await?;
        if greeting.cluster != cluster {
            return refuse(format!(
                "it is in cluster {}, and we are in {cluster}",
                excerpt(&greeting.cluster)
            ));
        }
        Ok((greeting, callee))
    }
}

/// Reads a field that ends a message, and that an older release leaves out.
pub(super) fn read_trailing<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(T::deserialize(input).unwrap_or_default())
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let payload = postcard::to_stdvec(message).expect("a message is plain data");
    [&(payload.len() as u32).to_be_bytes()[..], &crc32fast::hash(&payload).to_be_bytes(), &payload].concat()
}

pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let prefix = stream.read_u64().await?;
    let (length, checksum, mut payload) = ((prefix >> 32) as u32, prefix as u32, Vec::new());
    stream.take(length.min(MESSAGE_BYTES_MAX).into()).read_to_end(&mut payload).await?;
    let is_intact = payload.len() == length as usize && crc32fast::hash(&payload) == checksum;
    if is_intact && let Ok(message) = postcard::from_bytes(&payload) {
        return Ok(message);
    }
    Err(io::Error::other("a message is damaged, cut short or too long"))
}
