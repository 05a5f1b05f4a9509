//! Three nodes and a controller on one virtual clock, over a network that delays and loses.
//!
//! The primary, the replica, the role machine and the election policy are the product's. Raft is not simulated: the
//! controller is a register that can be down, and whose writes land late.

mod links;
mod roles;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kerolox::internals::cluster::{ElectionPolicy, Extension, Groups, Put, Reach, Report, View, peer};
use kerolox::internals::flush::{Assignment, Replica, ReplicationState};
use kerolox::internals::log::{Header, Log, Position, files};
use kerolox::internals::runtime::Disk;
use kerolox::internals::server::RoleMachine;
use kerolox::internals::state::FORMAT_LEVEL;

pub use self::links::Wire;
use super::network::Uplink;
use crate::support::faulty_disk::FaultyDisk;
use crate::support::simulation::Simulation;
use crate::support::trace::record;

pub const TICK: Duration = Duration::from_millis(10);
/// Its index among the parties of the network.
pub const CONTROLLER: usize = 3;
const MIN_IN_SYNC: usize = 2;
/// What is running on a node.
pub enum Role {
    Down,
    /// Its disk has stalled between two roles. It will open the log for this assignment, or else as a replica.
    Opening(Option<Assignment>),
    Replica(Box<Replica>, Option<Wire>),
    /// With the deadline of its drain, once that has begun.
    Primary(Arc<ReplicationState>, Option<Instant>),
}

pub struct Node {
    pub simulation: Simulation,
    pub role: Role,
    pub is_frozen: bool,
    pub uplink: Uplink,
    /// The format level that its replica states, from its next start on.
    pub format_level: u32,
    /// The peer address of its next start. It begins with the node's index.
    address: String,
    /// Until this tick, its replica's thread is waiting for slow syncs.
    blocked_until: u64,
    /// For how long its disk has been stalled.
    stalled_ticks: u64,
    reach: Reach,
    pub machine: RoleMachine,
    /// What it has heard from the controller.
    pub view: View,
    /// The primary that its role machine has told it to follow, and that primary's epoch.
    target: Option<(usize, u64)>,
}

enum Packet {
    Report(usize, Box<Report>),
    Closed(u64),
    Put(Put),
    View(usize, View),
}

pub struct Cluster {
    pub nodes: [Node; 3],
    pub rng: fastrand::Rng,
    /// By sender and receiver.
    pub is_cut: [[bool; 4]; 4],
    /// By caller and callee. A connection that was made the other way round still works.
    pub is_port_closed: [[bool; 3]; 3],
    pub is_controller_down: bool,
    pub delay_ticks_max: u64,
    /// For the primaries that start from now on.
    pub min_in_sync: usize,
    /// Why links were dropped, as the replicas saw it.
    pub link_faults: Vec<String>,
    /// Otherwise a log that does not open fails the test, though its node could mend it.
    pub expects_damage: bool,
    policy: ElectionPolicy,
    groups: Groups,
    past: Vec<Groups>,
    packets: Vec<(u64, Packet)>,
    ticks: u64,
}

impl Cluster {
    /// No node is started yet.
    pub fn new(seed: u64) -> Cluster {
        let mut rng = fastrand::Rng::with_seed(seed);
        let nodes = [0, 1, 2].map(|index| Node {
            simulation: Simulation::new(rng.u64(..)),
            role: Role::Down,
            is_frozen: false,
            uplink: Uplink::default(),
            format_level: FORMAT_LEVEL,
            address: index.to_string(),
            blocked_until: 0,
            stalled_ticks: 0,
            reach: Reach::default(),
            machine: new_machine(index.to_string(), 0),
            view: View::default(),
            target: None,
        });
        let policy = ElectionPolicy::new(nodes[0].simulation.world().now.instant);
        let (is_cut, link_faults, groups, past, packets) = Default::default();
        Cluster {
            nodes,
            rng,
            is_cut,
            is_port_closed: Default::default(),
            is_controller_down: false,
            delay_ticks_max: 3,
            min_in_sync: MIN_IN_SYNC,
            link_faults,
            expects_damage: false,
            policy,
            groups,
            past,
            packets,
            ticks: 0,
        }
    }

    pub fn assignment(&self) -> Option<&Assignment> {
        self.groups.0.get("g")
    }

    /// The node that the controller has as the primary.
    pub fn primary(&self) -> Option<usize> {
        self.assignment().map(|it| index_of(&it.primary.address))
    }

    /// The nodes that the controller has in the in-sync set.
    pub fn in_sync(&self) -> Vec<usize> {
        self.assignment().iter().flat_map(|it| &it.in_sync).map(|it| index_of(&it.address)).collect()
    }

    /// The nodes that take clients. Two may think that they should.
    pub fn serving(&self) -> impl Iterator<Item = usize> {
        (0..3).filter(|&index| {
            !matches!(self.nodes[index].role, Role::Down) && self.nodes[index].machine.report().serving > 0
        })
    }

    pub fn start(&mut self, index: usize) -> Result<(), String> {
        let node = &mut self.nodes[index];
        if matches!(node.role, Role::Down) {
            node.machine = new_machine(node.address.clone(), self.rng.u64(..));
            (node.blocked_until, node.stalled_ticks, node.reach) = Default::default();
            // The first voter that answers may be far behind.
            node.view =
                View { groups: self.rng.choice(&self.past).cloned().unwrap_or_default(), ..View::default() };
            self.become_replica(index)?;
        }
        Ok(())
    }

    /// With `power`, what was not synced is at risk too.
    pub fn crash(&mut self, index: usize, power: bool) {
        self.hang_up(index);
        let node = &mut self.nodes[index];
        (node.role, node.is_frozen) = (Role::Down, false);
        if power {
            node.simulation.cut_power();
        } else {
            node.simulation.kill();
            let incarnation = node.machine.report().incarnation;
            self.post(index, CONTROLLER, Packet::Closed(incarnation));
        }
    }

    /// Tells a node to stop, as SIGTERM does.
    pub fn stop(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.machine.handle_stop(node.simulation.world().now.instant);
    }

    pub fn wipe(&mut self, index: usize) {
        self.crash(index, false);
        self.nodes[index].simulation.world().disk = FaultyDisk::new(self.rng.u64(..));
    }

    /// Kills a node whose name will give its old address for `stale_ticks` more, as a pod's does. Its next start is
    /// at a new one.
    pub fn move_behind_name(&mut self, index: usize, stale_ticks: u64) {
        self.crash(index, true);
        self.nodes[index].uplink.resolves_at = self.ticks + stale_ticks;
    }

    /// Kills a node that is known by its IP address. Its next start has the same disk, and another peer address.
    pub fn readdress(&mut self, index: usize) {
        self.crash(index, true);
        self.nodes[index].address = format!("{index}.{}", self.ticks);
    }

    pub fn slow_syncs(&mut self, index: usize, time: Duration) {
        self.nodes[index].simulation.disk().set_faults(|faults| faults.sync_time = time);
    }

    /// Makes a node's network and disk fast again.
    pub fn speed_up(&mut self, index: usize) {
        let uplink = &mut self.nodes[index].uplink;
        (uplink.delay_ticks, uplink.bytes_per_tick) = (0, None);
        self.slow_syncs(index, Duration::ZERO);
    }

    /// Ends every cut and stall, and starts the nodes that are down. What is slow stays slow.
    pub fn heal(&mut self) -> Result<(), String> {
        self.is_port_closed = Default::default();
        (self.is_cut, self.is_controller_down, self.delay_ticks_max) = (Default::default(), false, 3);
        for index in 0..3 {
            self.nodes[index].is_frozen = false;
            self.nodes[index]
                .simulation
                .disk()
                .set_faults(|faults| (faults.stalled, faults.calls_until_death) = (false, None));
            self.start(index)?;
        }
        Ok(())
    }

    /// Heals and speeds up everything, and waits until all three are in sync under a primary that serves.
    pub fn settle(&mut self) -> Result<usize, String> {
        (0..3).for_each(|index| self.speed_up(index));
        let mut steady_ticks = 0;
        for _ in 0..9000 {
            self.heal()?;
            self.tick()?;
            let is_current =
                |incarnation| self.nodes.iter().any(|node| node.machine.report().incarnation == incarnation);
            let whole = self
                .assignment()
                .filter(|it| it.in_sync.iter().filter(|member| is_current(member.incarnation)).count() == 3);
            let primary = whole.and_then(|it| {
                self.serving().find(|&index| self.nodes[index].machine.report().serving == it.epoch)
            });
            let is_level = |primary: usize| {
                self.nodes.iter().all(|node| {
                    node.machine.report().log.map(|log| log.end) == Some(self.log(primary).committed.get())
                })
            };
            steady_ticks = if primary.is_some_and(is_level) { steady_ticks + 1 } else { 0 };
            if let Some(primary) = primary.filter(|_| steady_ticks > 200) {
                return Ok(primary);
            }
        }
        Err(format!("the group has not healed: {:?}; {:?}", self.assignment(), self.link_faults.last()))
    }

    pub fn log(&self, primary: usize) -> Arc<Log> {
        self.nodes[primary].simulation.log()
    }

    /// Compares every frame that the primary retains with the replicas' bytes.
    pub fn compare_logs(&self, primary: usize) -> Result<(), String> {
        let log = self.log(primary);
        let read = |disk: &dyn Disk, position: Position, len| {
            let segment = log.geometry.segment(position);
            disk.open(&files::segment(segment))
                .and_then(|file| disk.read(&file, segment.offset_of(position), len))
                .ok()
        };
        let mut position = log.start.get();
        while position < log.committed.get() {
            let header = read(&*log.disk, position, 4096)
                .and_then(|block| Header::decode(&block, &log.geometry, position));
            let header = header.ok_or_else(|| format!("the primary has no frame at {position}"))?;
            let copies = self
                .nodes
                .each_ref()
                .map(|node| read(&node.simulation.disk(), position, header.written_bytes()));
            if copies.iter().any(|copy| *copy != copies[primary]) {
                return Err(format!("the logs differ at {position}"));
            }
            position = header.end();
        }
        Ok(())
    }

    pub fn tick(&mut self) -> Result<(), String> {
        self.ticks += 1;
        for index in 0..3 {
            let node = &self.nodes[index];
            node.simulation.disk().pass(TICK);
            if node.is_frozen || matches!(node.role, Role::Down) {
                node.simulation.freeze(TICK);
                continue;
            }
            node.simulation.tick(TICK, 20);
            let outcome = self.step_link(index).and_then(|()| self.step_role(index));
            if self.nodes[index].simulation.disk().is_dead() {
                self.crash(index, true);
                continue;
            }
            outcome?;
            record((self.ticks, index, std::mem::discriminant(&self.nodes[index].role)));
            if !matches!(self.nodes[index].role, Role::Down) && self.rng.u8(..8) == 0 {
                self.post_report(index);
            }
        }
        self.control();
        Ok(())
    }

    fn post(&mut self, from: usize, to: usize, packet: Packet) {
        let delay_of = |party: usize| self.nodes.get(party).map(|node| node.uplink.delay_ticks);
        let delay = delay_of(from).or(delay_of(to)).unwrap_or_else(|| self.quorum_ticks());
        if !self.is_cut[from][to] {
            self.packets.push((self.ticks + delay + self.rng.u64(..=self.delay_ticks_max), packet));
        }
    }

    /// How long the controller takes to write: a sync on its leader, a round trip, and a sync on a second voter.
    fn quorum_ticks(&self) -> u64 {
        let mut times = self.nodes.each_ref().map(|node| {
            let mut sync_time = Duration::ZERO;
            node.simulation.disk().set_faults(|faults| sync_time = faults.sync_time);
            2 * (node.uplink.delay_ticks + ticks_in(sync_time))
        });
        times.sort_unstable();
        times[1]
    }

    /// Whether `caller` can make a new connection to the peer port of `callee`.
    fn can_call(&self, caller: usize, callee: usize) -> bool {
        let is_cut = self.is_cut[caller][callee] || self.is_cut[callee][caller];
        !is_cut && !self.is_port_closed[caller][callee] && self.ticks >= self.nodes[callee].uplink.resolves_at
    }

    fn post_report(&mut self, index: usize) {
        let now = self.nodes[index].simulation.world().now.instant;
        let addresses = self.nodes.each_ref().map(|node| node.machine.report().address.clone());
        self.nodes[index].reach.expect(&addresses, now);
        for (other, address) in addresses.iter().enumerate() {
            let is_running = !self.nodes[other].is_frozen && !matches!(self.nodes[other].role, Role::Down);
            if is_running && self.can_call(index, other) {
                self.nodes[index].reach.handle_answer(address, now);
            }
        }
        let mut report = Box::new(self.nodes[index].machine.report().clone());
        report.extension.as_mut().unwrap().unreached = self.nodes[index].reach.unreached(now);
        record(peer::encode(&report));
        self.post(index, CONTROLLER, Packet::Report(index, report));
    }

    fn control(&mut self) {
        let now = self.nodes[0].simulation.world().now.instant;
        for (_, packet) in self.packets.extract_if(.., |(due, _)| *due <= self.ticks).collect::<Vec<_>>() {
            match packet {
                Packet::View(index, view) => {
                    let known = &mut self.nodes[index].view;
                    known.groups.merge(view.groups);
                    (known.nodes, known.leader) = (view.nodes, view.leader);
                }
                _ if self.is_controller_down => {}
                Packet::Report(index, report) => {
                    self.policy.handle_report((*report).clone(), report.incarnation, now);
                    let view = View {
                        groups: self.groups.clone(),
                        nodes: self
                            .policy
                            .nodes(now)
                            .map(|(report, is_alive)| (report.clone(), is_alive))
                            .collect(),
                        leader: Some(CONTROLLER.to_string()),
                        ..View::default()
                    };
                    record(peer::encode(&view));
                    self.post(CONTROLLER, index, Packet::View(index, view));
                }
                Packet::Closed(incarnation) => self.policy.handle_closed(incarnation, now),
                Packet::Put(put) => self.past.extend(self.groups.apply(put).then(|| self.groups.clone())),
            }
        }
        if !self.is_controller_down && self.ticks.is_multiple_of(5) {
            self.policy.tick(now);
            for put in self.policy.decide(&self.groups, &["0", "1", "2"].map(String::from), now) {
                self.post(CONTROLLER, CONTROLLER, Packet::Put(put));
            }
        }
    }
}

fn index_of(address: &str) -> usize {
    address[..1].parse().unwrap()
}

fn ticks_in(time: Duration) -> u64 {
    time.div_duration_f64(TICK) as u64
}

fn new_machine(address: String, incarnation: u64) -> RoleMachine {
    let report = Report {
        address,
        incarnation,
        group: Some("g".into()),
        extension: Some(Extension::default()),
        ..Report::default()
    };
    RoleMachine::new(report, MIN_IN_SYNC, Duration::ZERO)
}
