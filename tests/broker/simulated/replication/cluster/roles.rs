//! Takes a simulated node from one role to the next, as the server does for a real one.

use std::sync::Arc;
use std::time::Duration;

use kerolox::internals::flush::{Assignment, Replica, ReplicaConfig, ReplicationState};
use kerolox::internals::runtime::Disk;
use kerolox::internals::server::{Next, PrimaryAction, PrimaryStatus, ReplicaAction};
use kerolox::internals::state::State;

use super::{Cluster, Node, Role, index_of};
use crate::support::simulation::Simulation;

/// How long a primary may take to drain, as in the server.
const DRAIN_MAX: Duration = Duration::from_secs(15);
/// After this long with a stalled disk a node knows of it, as in the server.
const STALL_TICKS: u64 = 600;

impl Cluster {
    /// Steps a node's role machine, and carries out its actions.
    pub(super) fn step_role(&mut self, index: usize) -> Result<(), String> {
        let Node { simulation, role, machine, view, target, stalled_ticks, .. } = &mut self.nodes[index];
        let now = simulation.world().now.instant;
        *stalled_ticks = if simulation.disk().is_stalled() { *stalled_ticks + 1 } else { 0 };
        machine.set_disk_stalled(*stalled_ticks >= STALL_TICKS);
        match role {
            Role::Down => {}
            Role::Opening(assignment) => {
                if machine.step_closed(view, 0, now).contains(&ReplicaAction::Exit) {
                    self.crash(index, false);
                } else if let Some(assignment) = assignment.clone() {
                    self.become_primary(index, assignment)?;
                } else {
                    self.become_replica(index)?;
                }
            }
            Role::Replica(replica, _) => {
                for action in machine.step_replica(view, replica.status(), 0, now) {
                    match action {
                        ReplicaAction::Follow(primary) => {
                            *target = primary.map(|(address, epoch)| (index_of(&address), epoch))
                        }
                        ReplicaAction::Relay(_) | ReplicaAction::Unregister => {}
                        ReplicaAction::BecomePrimary(assignment) => {
                            return self.become_primary(index, assignment);
                        }
                        ReplicaAction::Exit => {
                            self.crash(index, false);
                            break;
                        }
                    }
                }
            }
            Role::Primary(replication, drain_deadline) => {
                let shared = simulation.world().engine.as_ref().unwrap().shared.clone();
                for action in machine.step_primary(view, PrimaryStatus::read(&shared, replication), now) {
                    match action {
                        PrimaryAction::Assign(assignment) => {
                            replication.assignment.store(Arc::new(assignment))
                        }
                        // Clients connect to the nodes whose reports say that they serve.
                        PrimaryAction::Serve | PrimaryAction::Register(_) => {}
                        PrimaryAction::Depose => shared.progress.depose(),
                        PrimaryAction::Drain => {
                            shared.stop();
                            *drain_deadline = Some(now + DRAIN_MAX);
                        }
                    }
                }
                if machine.must_abandon() {
                    shared.progress.depose();
                    *drain_deadline = Some(now);
                }
                if drain_deadline.is_some_and(|deadline| is_drained(simulation) || now >= deadline) {
                    // The last answers reach their clients.
                    simulation.tick(Duration::ZERO, 100);
                    simulation.kill();
                    match machine.handle_primary_closed(shared.log.durable.get()) {
                        Next::BecomeReplica => self.become_replica(index)?,
                        Next::Exit => self.crash(index, false),
                    }
                }
            }
        }
        Ok(())
    }

    fn become_primary(&mut self, index: usize, assignment: Assignment) -> Result<(), String> {
        self.hang_up(index);
        let Node { simulation, role, machine, .. } = &mut self.nodes[index];
        if simulation.disk().is_stalled() {
            *role = Role::Opening(Some(assignment));
            return Ok(());
        }
        let replication = ReplicationState::new(assignment.clone(), self.min_in_sync);
        *role = Role::Primary(replication.clone(), None);
        simulation.world().settings.shards = self.rng.usize(1..=3);
        simulation.start_in(Some(replication)).map_err(|error| error.to_string())?;
        let world = simulation.world();
        let durable = world.engine.as_ref().unwrap().shared.log.durable.get();
        machine.handle_primary_opened(assignment, durable, world.now.instant);
        Ok(())
    }

    pub(super) fn become_replica(&mut self, index: usize) -> Result<(), String> {
        let Node { simulation, role, machine, target, format_level, .. } = &mut self.nodes[index];
        if simulation.disk().is_stalled() {
            *role = Role::Opening(None);
            return Ok(());
        }
        let world = simulation.world();
        let config = ReplicaConfig {
            disk: Arc::new(world.disk.clone()),
            settings: world.settings.log,
            empty_state: || Box::new(State::default()),
            address: machine.report().address.clone(),
            incarnation: machine.report().incarnation,
            format_level: *format_level,
        };
        (*role, *target) = (Role::Down, None);
        let replica = Replica::open(config, world.now.instant).map_err(|error| error.to_string())?;
        if replica.status().is_some_and(|log| log.is_damaged) && !self.expects_damage {
            return Err(world.disk.health().report().damage.concat());
        }
        *role = Role::Replica(Box::new(replica), None);
        machine.handle_replica_opened(world.now.instant);
        Ok(())
    }
}

fn is_drained(simulation: &Simulation) -> bool {
    let mut world = simulation.world();
    // Every shard is asked, because asking is what makes one tell the others that it is quiet.
    let drained: Vec<_> =
        world.engine.as_mut().unwrap().shards.iter_mut().map(|shard| shard.is_drained()).collect();
    !drained.contains(&false)
}
