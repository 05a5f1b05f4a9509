//! The controller: `openraft` keeps the groups' assignments, and the leader changes them as the [`ElectionPolicy`] says.
//!
//! Every node runs one, voter or not. It reports to all voters ten times a second, and learns the cluster's state
//! from their answers. An answer can be stale but never wrong, and versions only rise.

mod campaign;
mod contacts;
mod leadership;
pub mod network;
mod operations;
mod pace;
pub mod peer;
mod peer_problems;
pub mod peering;
mod problems;
mod reporting;
mod sharing;
pub mod standing;
pub mod store;
mod timeouts;
mod view;
mod voters;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use leadership::LeaderLog;
use network::Network;
use openraft::{Config, Raft, SnapshotPolicy};
use peer::Request;
use peering::Peering;
use reporting::Reporters;
use serde::Serialize;
use standing::Condition;
use store::{Store, Types};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

pub use self::view::View;
use super::election::ElectionPolicy;
use super::node_table::NodeTable;
use super::reach::Reach;
use super::report::Report;
use super::values::Values;
use crate::flush::Assignment;
use crate::net::Stream;
use crate::runtime::Disk;
use crate::state::change::FORMAT_LEVEL;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// An answer that takes longer is lost, and the connection is made anew.
const ANSWER_MAX: Duration = Duration::from_secs(6);
const IDLE_MAX: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(50);
/// For an entry of the Raft log, which is synced on the leader and then on a follower.
const WRITE_MAX: Duration = Duration::from_secs(10);

/// This node's part of the controller: its Raft node, its report to the voters, and its view of the cluster.
///
/// The role driver writes `report` and reads `view`, the peer port passes requests to [`Controller::serve`], and the name
/// server passes on what operators ask. All of it runs on the control thread.
pub struct Controller {
    pub peering: Arc<Peering>,
    /// The voters that the cluster was founded with, as the operator names them.
    peers: Vec<String>,
    raft: Raft<Types>,
    network: Network,
    store: Store,
    values: Arc<Values>,
    local: Mutex<LocalState>,
    /// This node's report. A change that notifies the receivers goes out at once, and any other at the next interval.
    pub report: watch::Sender<Report>,
    pub view: watch::Sender<View>,
    /// The last epoch that an operator has asked this node to give up.
    pub resignation: watch::Sender<u64>,
    /// That epoch with the member that the operator wants to lead next, if one was named.
    successor: watch::Sender<Option<(u64, String)>>,
    /// The server keeps it up to date.
    pub condition: watch::Sender<Condition>,
    started_at: Instant,
    /// Wakes the leader's task when a report has come.
    has_news: Notify,
}

/// What this node has heard from the others. It is neither replicated nor stored.
struct LocalState {
    policy: ElectionPolicy,
    node_table: NodeTable,
    /// When a leader last appended here.
    appended_at: Option<Instant>,
    /// When the view last came from the leader itself.
    led_at: Option<Instant>,
    /// When a view last named a leader.
    leader_named_at: Option<Instant>,
    reach: Reach,
}

impl Controller {
    pub async fn start(
        peering: Arc<Peering>,
        peers: Vec<String>,
        mut report: Report,
        disk: Arc<dyn Disk>,
        values: Arc<Values>,
    ) -> Result<Arc<Controller>> {
        let store = Store::open(disk)?;
        let config = Config {
            cluster_name: peering.cluster.clone(),
            heartbeat_interval: 100,
            // We start elections ourselves. For the longer of these times after an append, a voter refuses its vote.
            election_timeout_min: 200,
            election_timeout_max: 400,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(32),
            snapshot_max_chunk_size: 256 << 10,
            max_in_snapshot_log_to_keep: 8,
            max_payload_entries: 32,
            enable_elect: false,
            ..Config::default()
        };
        let config = Arc::new(config.validate()?);
        let network = Network::new(peering.clone());
        let raft = Raft::new(store.raft_id(), config, network.clone(), store.clone(), store.clone()).await?;
        report.raft_id = store.raft_id();
        report.has_raft_log = raft.is_initialized().await?;
        report.extension.get_or_insert_default().known_level = FORMAT_LEVEL;
        let local = LocalState {
            policy: ElectionPolicy::new(Instant::now()),
            node_table: NodeTable::default(),
            appended_at: None,
            led_at: None,
            leader_named_at: None,
            reach: Reach::default(),
        };
        Ok(Arc::new(Controller {
            peering,
            peers,
            raft,
            network,
            store,
            values,
            local: Mutex::new(local),
            report: watch::Sender::new(report),
            view: watch::Sender::default(),
            resignation: watch::Sender::new(0),
            successor: watch::Sender::new(None),
            condition: watch::Sender::default(),
            started_at: Instant::now(),
            has_news: Notify::new(),
        }))
    }

    /// Returns only if Raft has stopped, which takes a failed write.
    pub async fn run(self: Arc<Self>) -> anyhow::Error {
        let (mut reporters, mut leader_log) = (Reporters::default(), LeaderLog::default());
        tokio::spawn(self.clone().tend_voters());
        tokio::spawn(self.clone().lead());
        tokio::spawn(self.clone().share_values());
        loop {
            if let Err(fatal) = &self.raft.metrics().borrow().running_state {
                return anyhow::anyhow!("the controller has failed: {fatal}");
            }
            let voters = self.voters();
            let heard_of = self.view.borrow().voters.clone();
            let (locations, mut called) = (self.locations(), self.nodes_to_call(&voters));
            called.extend(locations.values().cloned());
            self.network.contacts().locations = locations;
            self.local().reach.expect(&called, Instant::now());
            self.update_reporters(&mut reporters, called);
            if self.report.borrow().has_raft_log == voters.is_empty() {
                self.report.send_modify(|report| report.has_raft_log = !voters.is_empty());
            }
            self.local().policy.tick(Instant::now());
            // A node that is not a voter yet knows the voters only from their views.
            let known_voters = if voters.is_empty() { &heard_of } else { &voters };
            self.local().policy.forget_replaced(known_voters, Instant::now());
            self.consider_election(&voters).await;
            self.log_leader(&mut leader_log);
            tokio::time::sleep(TICK).await;
        }
    }

    /// The highest format level that each other member of this node's group knows, by address.
    pub fn levels_in_group(&self) -> BTreeMap<String, u32> {
        let group = self.report.borrow().group.clone().unwrap_or_default();
        let voters = self.view.borrow().voters.clone();
        let mut levels = self.local().node_table.levels_in(&group, &voters, Instant::now());
        levels.remove(&self.peering.address);
        levels
    }

    /// Answers a peer's requests, after its greeting.
    pub async fn serve(self: &Arc<Self>, mut stream: Stream, connection: u64) -> io::Result<()> {
        let served = async {
            let mut is_first = true;
            while timeout(IDLE_MAX, stream.peek()).await??.is_some() {
                let request = timeout(ANSWER_MAX, peer::read(&mut stream)).await??;
                let is_trial = std::mem::take(&mut is_first) && self.is_heard_elsewhere(&request);
                let answer =
                    if is_trial { self.answer_report() } else { self.answer(request, connection).await };
                timeout(ANSWER_MAX, stream.write_all(&answer)).await??;
            }
            Ok(())
        };
        let served = served.await;
        self.local().policy.handle_closed(connection, Instant::now());
        served
    }

    /// Whether this is a report from a node whose reports come on another connection. The first on a new connection is
    /// then not recorded: the caller may be looking for another node, and its hanging up would be taken for its death.
    fn is_heard_elsewhere(&self, request: &Request) -> bool {
        let Request::Report(report, _) = request else { return false };
        let local = self.local();
        local
            .policy
            .alive(&report.address, Instant::now())
            .is_some_and(|last| last.incarnation == report.incarnation)
    }

    fn answer_report(&self) -> Vec<u8> {
        peer::encode(&Ok::<_, String>((self.own_view(), Some(self.answerer()))))
    }

    async fn answer(self: &Arc<Self>, request: Request, connection: u64) -> Vec<u8> {
        fn encode<T: Serialize>(answer: Result<T, impl ToString>) -> Vec<u8> {
            peer::encode(&answer.map_err(|error| error.to_string()))
        }
        match request {
            Request::Report(report, extension) => {
                let report = Report { extension, ..*report };
                self.local().policy.handle_report(report, connection, Instant::now());
                self.has_news.notify_one();
                self.answer_report()
            }
            Request::Append(id, _) | Request::Vote(id, _) | Request::Snapshot(id, _)
                if id != self.store.raft_id() =>
            {
                encode(Err::<(), _>("another node has this address now"))
            }
            // Raft waits for its disk, so these would pile up.
            Request::Append(..) | Request::Vote(..) | Request::Snapshot(..) if self.is_disk_stalled() => {
                encode(Err::<(), _>("this node's disk has stalled"))
            }
            Request::Append(_, request) => {
                let answer = self.raft.append_entries(request).await;
                if answer.as_ref().is_ok_and(|answer| answer.is_success() || answer.is_conflict()) {
                    self.local().appended_at = Some(Instant::now());
                }
                encode(answer)
            }
            Request::Vote(_, request) => {
                let answer = self.raft.vote(request).await;
                if answer.as_ref().is_ok_and(|answer| answer.vote_granted) {
                    self.network.campaign().handle_vote(Instant::now());
                }
                encode(answer)
            }
            Request::Snapshot(_, request) => encode(self.raft.install_snapshot(request).await),
            Request::Resign(epoch) => encode(self.accept_resignation(epoch, None)),
            Request::ResignFor(epoch, successor) => encode(self.accept_resignation(epoch, Some(successor))),
            Request::ReplaceVoter { old, new } => encode(self.replace_voter_here(&old, &new).await),
            Request::Values { after } => encode(Ok::<_, String>(self.values.page(after))),
            Request::Identify => encode(Ok::<_, String>(self.answerer())),
        }
    }

    fn local(&self) -> MutexGuard<'_, LocalState> {
        self.local.lock().expect("no holder panics")
    }

    fn own_view(&self) -> View {
        let (leader, now) = (self.heard_leader(), Instant::now());
        let nodes: Vec<_> =
            self.local().policy.nodes(now).map(|(it, is_alive)| (it.clone(), is_alive)).collect();
        let extensions = nodes.iter().map(|(report, _)| report.extension.clone()).collect();
        View { groups: self.store.groups(), nodes, voters: self.voters(), leader, extensions }
    }

    /// Makes the decisions whenever this node is the leader.
    async fn lead(self: Arc<Self>) {
        loop {
            let _ = timeout(REPORT_INTERVAL, self.has_news.notified()).await;
            let (voters, now) = (self.voters(), Instant::now());
            if self.raft.metrics().borrow().state.is_leader() {
                let puts = self.local().policy.decide(&self.store.groups(), &voters, now);
                for put in puts {
                    let Assignment { epoch, primary, .. } = put.assignment.clone();
                    let group = put.group.clone();
                    let is_election = self.store.groups().0.get(&group).is_none_or(|it| it.epoch < epoch);
                    // A write that fails or is late is decided afresh, and its version makes a repeat harmless.
                    let written = timeout(WRITE_MAX, self.raft.client_write(put)).await;
                    if is_election && matches!(written, Ok(Ok(response)) if response.data) {
                        tracing::info!(group, epoch, primary = primary.address, "elected a primary");
                    }
                }
            }
        }
    }
}
