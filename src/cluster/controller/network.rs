//! Calls to other nodes' controllers, ours and Raft's.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::error::{InstallSnapshotError, RPCError, RaftError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetwork, RaftNetworkFactory};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;

use super::peer::{Request, encode, read};
use super::peering::{Peering, Traffic};
use super::store::Types;
use crate::net::Stream;

/// Asks one peer, one request at a time, connecting as needed.
pub struct PeerClient {
    peering: Arc<Peering>,
    address: String,
    /// Put back only after an answer, so that a call which is given up takes its connection with it.
    stream: Option<Stream>,
}

impl PeerClient {
    pub fn new(peering: &Arc<Peering>, address: &str) -> PeerClient {
        PeerClient { peering: peering.clone(), address: address.to_owned(), stream: None }
    }

    pub async fn call<T: DeserializeOwned>(&mut self, request: &Request) -> io::Result<T> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.peering.connect(&self.address, Traffic::Requests).await?,
        };
        stream.write_all(&encode(request)).await?;
        let answer: Result<T, String> = read(&mut stream).await?;
        self.stream = Some(stream);
        answer.map_err(io::Error::other)
    }
}

/// Carries Raft's requests to the node with this Raft id.
pub struct RaftClient(u64, PeerClient);

type Called<T, E = RaftError<u64>> = Result<T, RPCError<u64, BasicNode, E>>;

impl RaftNetworkFactory<Types> for Arc<Peering> {
    type Network = RaftClient;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> RaftClient {
        RaftClient(target, PeerClient::new(self, &node.addr))
    }
}

impl RaftNetwork<Types> for RaftClient {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Called<AppendEntriesResponse<u64>> {
        self.1.call(&Request::Append(self.0, request)).await.map_err(unreachable)
    }

    async fn vote(&mut self, request: VoteRequest<u64>, _: RPCOption) -> Called<VoteResponse<u64>> {
        self.1.call(&Request::Vote(self.0, request)).await.map_err(unreachable)
    }

    async fn install_snapshot(
        &mut self,
        request: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> Called<InstallSnapshotResponse<u64>, RaftError<u64, InstallSnapshotError>> {
        self.1.call(&Request::Snapshot(self.0, request)).await.map_err(unreachable)
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(Duration::from_millis(100)))
    }
}

fn unreachable<E: From<Unreachable>>(error: io::Error) -> E {
    Unreachable::new(&error).into()
}
