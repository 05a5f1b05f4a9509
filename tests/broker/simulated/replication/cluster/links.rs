//! The simulated connections between a primary and its replicas.

use kerolox::internals::flush::{Link, ReplicaError};

use super::{Cluster, Role, ticks_in};
use crate::simulated::replication::network::Stream;
use crate::support::trace::record;

/// How much a wire or a socket holds before it takes no more.
const BUFFER_BYTES: usize = 100_000;
/// A connection is ready after this many round trips: TCP's, TLS's and two for the peer secret.
const HANDSHAKE_TRIPS: u64 = 4;

/// A replica's connection to a primary, with the bytes that are under way.
pub struct Wire {
    primary: usize,
    epoch: u64,
    number: u64,
    pub down: Stream,
    pub up: Stream,
    /// What has reached the replica's machine, and waits to be read.
    socket: Vec<u8>,
}

impl Cluster {
    /// Uses the primary's end of a wire, if that is still there. The flag says that it is being dropped.
    fn at_primary<T>(&self, wire: &Wire, act: impl FnOnce(&mut Link, bool) -> T) -> Option<T> {
        let mut world = self.nodes[wire.primary].simulation.world();
        let engine = world.engine.as_mut().filter(|engine| engine.shared.log.epoch() == wire.epoch)?;
        engine
            .flush_core
            .replication
            .as_mut()?
            .link(wire.number)
            .map(|(link, is_dropped)| act(link, is_dropped))
    }

    pub(super) fn hang_up(&mut self, index: usize) {
        if let Role::Replica(_, wire) = &mut self.nodes[index].role
            && let Some(wire) = wire.take()
            && self.at_primary(&wire, |_, is_dropped| is_dropped || !self.is_cut[index][wire.primary])
                == Some(true)
        {
            let mut world = self.nodes[wire.primary].simulation.world();
            world.engine.as_mut().unwrap().flush_core.replication.as_mut().unwrap().close_link(wire.number);
        }
    }

    /// Moves a wire's bytes on by one tick, and returns whether the replica's end of it is still open.
    fn carry(&mut self, index: usize, wire: &mut Wire) -> bool {
        if self.is_port_closed[index][wire.primary] {
            return true;
        }
        let (can_send, can_hear) = (!self.is_cut[index][wire.primary], !self.is_cut[wire.primary][index]);
        let path = self.nodes[index].uplink.to(self.nodes[wire.primary].uplink);
        let arriving = path.bytes_per_tick.min(self.rng.usize(..60_000));
        if can_hear && wire.socket.len() < BUFFER_BYTES {
            wire.socket.extend(wire.down.read(arriving, self.ticks));
        }
        let up = wire.up.read(if can_send { path.bytes_per_tick } else { 0 }, self.ticks);
        let has_room = wire.down.bytes.len() < BUFFER_BYTES;
        let down = self.at_primary(wire, |link, is_dropped| {
            link.input.extend(up);
            (if has_room { take_output(link) } else { Vec::new() }, is_dropped)
        });
        let (bytes, has_ended) = down.unwrap_or((Vec::new(), true));
        wire.down.write(bytes, self.ticks + path.delay_ticks);
        !(has_ended && can_hear && wire.down.bytes.is_empty())
    }

    /// Connects a replica to the primary that it is to follow, moves some bytes each way, and steps it.
    pub(super) fn step_link(&mut self, index: usize) -> Result<(), String> {
        let (mut replica, mut wire) = match std::mem::replace(&mut self.nodes[index].role, Role::Down) {
            Role::Replica(replica, mut wire) if self.ticks < self.nodes[index].blocked_until => {
                wire.iter_mut().for_each(|wire| _ = self.carry(index, wire));
                self.nodes[index].role = Role::Replica(replica, wire);
                return Ok(());
            }
            Role::Replica(replica, wire) => (replica, wire),
            other => {
                self.nodes[index].role = other;
                return Ok(());
            }
        };
        let now = self.nodes[index].simulation.world().now;
        let (disk, uplink) = (self.nodes[index].simulation.disk(), self.nodes[index].uplink);
        let target = self.nodes[index].target;
        let mut is_open = wire.as_ref().is_none_or(|wire| Some((wire.primary, wire.epoch)) == target);
        if let Some((primary, epoch)) =
            target.filter(|(primary, _)| wire.is_none() && self.can_call(index, *primary))
        {
            let world = &mut *self.nodes[primary].simulation.world();
            let engine = world.engine.as_mut().filter(|engine| engine.shared.log.epoch() == epoch);
            if let Some(number) =
                engine.and_then(|engine| engine.flush_core.replication.as_mut()?.open_link(world.now.instant))
            {
                let (down, mut up) = (Stream::default(), Stream::default());
                let delay_ticks = uplink.to(self.nodes[primary].uplink).delay_ticks;
                replica.follow(epoch);
                up.write(
                    take_output(&mut replica.link),
                    self.ticks + (2 * HANDSHAKE_TRIPS + 1) * delay_ticks,
                );
                wire = Some(Wire { primary, epoch, number, down, up, socket: Vec::new() });
            }
        } else if let Some(wire) = &mut wire {
            is_open &= self.carry(index, wire);
            if replica.wants_input() {
                replica.link.input.extend(wire.socket.drain(..));
            }
            let delay_ticks = uplink.to(self.nodes[wire.primary].uplink).delay_ticks;
            wire.up.write(take_output(&mut replica.link), self.ticks + delay_ticks);
        }
        let blocked_before = disk.blocked_for();
        let stepped = if disk.is_stalled() { Ok(()) } else { replica.step(now.instant) };
        self.nodes[index].blocked_until = self.ticks + ticks_in(disk.blocked_for() - blocked_before);
        if self.rng.u8(..4) == 0
            && let Some(archiver) = &mut *replica.archiver.lock().unwrap()
        {
            archiver.step(now);
        }
        let outcome = match stepped {
            Ok(()) if is_open => Ok(false),
            Err(ReplicaError::Log(error)) => Err(error),
            ended => {
                self.link_faults.extend(ended.err().map(|fault| fault.to_string()));
                replica.reset_link(now.instant).map(|()| true)
            }
        };
        self.nodes[index].role = Role::Replica(replica, wire);
        outcome.map_err(|error| error.to_string())?.then(|| self.hang_up(index));
        Ok(())
    }
}

fn take_output(link: &mut Link) -> Vec<u8> {
    let bytes = link.output().collect::<Vec<_>>().concat();
    record(&bytes);
    link.handle_sent(bytes.len());
    bytes
}
