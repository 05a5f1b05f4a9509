//! A cluster of real processes. Each has a loopback address of its own, since peers must know their ports.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use kerolox::internals::model::{ClusterStatus, Role};
use tempfile::TempDir;

use crate::support::process::{Broker, eventually, kerolox, serve};
use crate::support::proxy::Proxy;

pub struct Nodes {
    pub host: String,
    pub directories: [TempDir; 4],
    pub running: [Option<Broker>; 4],
    /// None, or one in front of each node's peer port.
    proxies: Vec<Proxy>,
}

impl Nodes {
    pub fn new() -> Nodes {
        static TESTS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = format!("127.{}.{low}.{}", high | 1, TESTS.fetch_add(1, SeqCst));
        Nodes {
            host,
            directories: [(); 4].map(|()| tempfile::tempdir().unwrap()),
            running: Default::default(),
            proxies: Vec::new(),
        }
    }

    /// Every connection to a node's peer port goes through that node's [`Nodes::proxy`], even the node's own.
    pub fn behind_proxies() -> Nodes {
        let mut nodes = Nodes::new();
        nodes.proxies =
            (0..4).map(|index| Proxy::start(&nodes.peer(index), &nodes.behind_proxy(index))).collect();
        nodes
    }

    pub fn proxy(&self, index: usize) -> &Proxy {
        &self.proxies[index]
    }

    fn behind_proxy(&self, index: usize) -> String {
        format!("{}:{}", self.host, 20_030 + index)
    }

    /// Three voters of one group, all in sync.
    pub fn formed() -> Nodes {
        let mut nodes = Nodes::new();
        (0..3).for_each(|index| nodes.start(index, &[]));
        nodes.await_in_sync(3);
        nodes
    }

    pub fn peer(&self, index: usize) -> String {
        format!("{}:{}", self.host, 20_020 + index)
    }

    pub fn start(&mut self, index: usize, more: &[&str]) {
        self.running[index] = Some(Broker::spawn(self.command(kerolox(), index, more)));
    }

    /// The command with which `program` serves as this node.
    pub fn command(&self, program: Command, index: usize, more: &[&str]) -> Command {
        // Each broker also takes the port two below its own.
        let [broker, names] =
            [20_102 + 10 * index, 20_010 + index].map(|port| format!("{}:{port}", self.host));
        let (peer, peers) = (self.peer(index), [0, 1, 2].map(|index| self.peer(index)).join(","));
        let listen = if self.proxies.is_empty() { peer.clone() } else { self.behind_proxy(index) };
        let advertise: &[&str] = if self.proxies.is_empty() { &[] } else { &["--peer-advertise", &peer] };
        let args = [
            "--listen",
            &broker,
            "--namesrv-listen",
            &names,
            "--peer-listen",
            &listen,
            "--peers",
            &peers,
            "--shards",
            "2",
        ];
        serve(program, self.directories[index].path(), &[&args, advertise, more].concat())
    }

    pub fn node(&self, index: usize) -> &Broker {
        self.running[index].as_ref().unwrap()
    }

    /// The name servers of the three voters, beginning with that of `first`.
    pub fn name_servers(&self, first: usize) -> String {
        [0, 1, 2].map(|step| self.node((first + step) % 3).name_server.clone()).join(";")
    }

    pub fn status(&self, index: usize) -> ClusterStatus {
        serde_json::from_str(&self.node(index).stdout(&["cluster", "status", "--json"])).unwrap()
    }

    /// Waits until the node at `index` lists a problem of this kind about `subject`, and returns what was found.
    pub fn await_problem(&self, index: usize, kind: &str, subject: &str) -> String {
        let mut found = None;
        eventually(&format!("the status lists {kind} of {subject}"), || {
            let mut problems = self.status(index).problems.into_iter();
            found = problems.find(|it| it.kind == kind && it.subject() == subject && !it.remedy.is_empty());
            found.is_some()
        });
        found.unwrap().found
    }

    /// Waits until every running node agrees on a primary with this many live copies, and returns its index.
    pub fn await_in_sync(&self, count: usize) -> usize {
        let running: Vec<_> = (0..4).filter(|&index| self.running[index].is_some()).collect();
        let primary_of = |index| {
            let group = self.status(index).groups.into_iter().next().filter(|group| group.writable)?;
            let members = group
                .members
                .iter()
                .filter(|it| it.in_sync && it.alive && running.iter().any(|&i| self.peer(i) == it.peer));
            let primary = members
                .clone()
                .find(|member| member.role == Role::Primary)
                .filter(|_| members.count() == count)?;
            (0..4).find(|&index| self.peer(index) == primary.peer)
        };
        let mut found = None;
        eventually("the group is in sync", || {
            found = primary_of(running[0]);
            found.is_some() && running.iter().all(|&index| primary_of(index) == found)
        });
        found.unwrap()
    }
}
