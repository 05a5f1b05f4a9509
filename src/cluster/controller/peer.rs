//! The peer port's protocol: a greeting, and then either requests with their answers or a replication link.
//!
//! ```text
//! "KRXP" | u32 protocol version | a message with the Greeting
//! message: u32 length | u32 checksum | the postcard encoding
//! ```

use std::io;
use std::time::Duration;

use openraft::error::{InstallSnapshotError, RPCError, RaftError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetwork, RaftNetworkFactory};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::store::Types;
use crate::cluster::elector::Report;
use crate::wire::excerpt;

const MAGIC: &[u8; 4] = b"KRXP";
const PROTOCOL_VERSION: u32 = 1;
const MESSAGE_BYTES_MAX: u32 = 1 << 20;
const CONNECT_MAX: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub cluster: String,
    pub is_replica: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Report(Box<Report>),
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
}

impl Greeting {
    pub fn encode(&self) -> Vec<u8> {
        [MAGIC, &PROTOCOL_VERSION.to_be_bytes(), &encode(self)[..]].concat()
    }

    /// Reads no further than the greeting's end.
    pub async fn read(stream: &mut TcpStream, cluster: &str) -> io::Result<Greeting> {
        let mut magic = [0; 4];
        stream.read_exact(&mut magic).await?;
        if magic != *MAGIC {
            return Err(io::Error::other("it is no Kerolox peer"));
        }
        let version = stream.read_u32().await?;
        if version != PROTOCOL_VERSION {
            return Err(io::Error::other(format!(
                "it speaks peer protocol {version}, and we speak {PROTOCOL_VERSION}"
            )));
        }
        let greeting: Greeting = read(stream).await?;
        if greeting.cluster != cluster {
            return Err(io::Error::other(format!(
                "it is in cluster {}, and we are in {cluster}",
                excerpt(&greeting.cluster)
            )));
        }
        Ok(greeting)
    }
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let payload = postcard::to_stdvec(message).expect("a message is plain data");
    [&(payload.len() as u32).to_be_bytes()[..], &crc32fast::hash(&payload).to_be_bytes(), &payload].concat()
}

pub async fn read<T: DeserializeOwned>(stream: &mut TcpStream) -> io::Result<T> {
    let prefix = stream.read_u64().await?;
    let (length, checksum, mut payload) = ((prefix >> 32) as u32, prefix as u32, Vec::new());
    stream.take(length.min(MESSAGE_BYTES_MAX).into()).read_to_end(&mut payload).await?;
    let message = (payload.len() == length as usize && crc32fast::hash(&payload) == checksum)
        .then(|| postcard::from_bytes(&payload).ok());
    message.flatten().ok_or_else(|| io::Error::other("a message is damaged, cut short or too long"))
}

/// Asks one peer, one request at a time, connecting as needed.
#[derive(Debug)]
pub struct Caller {
    greeting: Vec<u8>,
    address: String,
    /// Put back only after an answer, so that a call which is given up takes its connection with it.
    stream: Option<TcpStream>,
}

impl Caller {
    pub fn new(cluster: &str, address: &str) -> Caller {
        let greeting = Greeting { cluster: cluster.to_owned(), is_replica: false }.encode();
        Caller { greeting, address: address.to_owned(), stream: None }
    }

    pub async fn call<T: DeserializeOwned>(&mut self, request: &Request) -> io::Result<T> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => {
                let mut stream = timeout(CONNECT_MAX, TcpStream::connect(&self.address)).await??;
                stream.set_nodelay(true)?;
                stream.write_all(&self.greeting).await?;
                stream
            }
        };
        stream.write_all(&encode(request)).await?;
        let answer: Result<T, String> = read(&mut stream).await?;
        self.stream = Some(stream);
        answer.map_err(io::Error::other)
    }
}

pub struct Network {
    pub cluster: String,
}

pub struct Voter(u64, Caller);

type Called<T, E = RaftError<u64>> = Result<T, RPCError<u64, BasicNode, E>>;

impl RaftNetworkFactory<Types> for Network {
    type Network = Voter;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Voter {
        Voter(target, Caller::new(&self.cluster, &node.addr))
    }
}

impl RaftNetwork<Types> for Voter {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Called<AppendEntriesResponse<u64>> {
        self.1.call(&Request::Append(self.0, request)).await.map_err(|error| Unreachable::new(&error).into())
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Called<VoteResponse<u64>> {
        self.1.call(&Request::Vote(self.0, request)).await.map_err(|error| Unreachable::new(&error).into())
    }

    async fn install_snapshot(
        &mut self,
        request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Called<InstallSnapshotResponse<u64>, RaftError<u64, InstallSnapshotError>> {
        self.1
            .call(&Request::Snapshot(self.0, request))
            .await
            .map_err(|error| Unreachable::new(&error).into())
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(Duration::from_millis(100)))
    }
}
