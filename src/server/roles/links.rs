//! Moves a replication link's bytes through its non-blocking socket, at either end.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::peer_port::LinkSink;
use crate::flush::FlushCore;
use crate::flush::link::Link;

const SLICES_MAX: usize = 128;

/// Reads what has arrived, about `bytes_max` at most, and returns how much that was. The stream's end is an error.
pub fn receive(socket: &mut TcpStream, link: &mut Link, bytes_max: usize) -> io::Result<usize> {
    let mut total = 0;
    let mut step = 1 << 10;
    while total < bytes_max {
        let start = link.input.len();
        link.input.resize(start + step, 0);
        let read = socket.read(&mut link.input[start..]);
        link.input.truncate(start + *read.as_ref().unwrap_or(&0));
        match read {
            // What came before the end, such as a refusal, is handled first.
            Ok(0) | Err(_) if total > 0 => break,
            Ok(0) => return Err(io::Error::other("the other end has closed the link")),
            Ok(count) if count < step => return Ok(total + count),
            Ok(count) => (total, step) = (total + count, (8 * step).min(256 << 10)),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(total)
}

/// Writes as much as the socket takes.
pub fn send(socket: &mut TcpStream, link: &mut Link) -> io::Result<()> {
    while link.output_bytes() > 0 {
        match socket.write_vectored(&link.output().take(SLICES_MAX).map(IoSlice::new).collect::<Vec<_>>()) {
            Ok(count) => link.handle_sent(count),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The sockets of a primary's links. The flush core's thread owns them.
#[derive(Default)]
pub struct ReplicaSockets(Vec<ReplicaSocket>);

/// One replica's connection.
struct ReplicaSocket {
    /// The number by which the flush core knows the link.
    number: u64,
    socket: TcpStream,
    is_readable: bool,
    /// What the next poll waits for.
    interest: PollFlags,
}

impl ReplicaSockets {
    /// Receives, steps the flush core once, sends, and then waits until there is more to do.
    pub fn step(&mut self, core: &mut FlushCore, LinkSink { sockets, bell }: &LinkSink) {
        let now = Instant::now();
        let Some(replication) = &mut core.replication else {
            if !core.step(now) {
                bell.wait(core.rest());
            }
            return;
        };
        while let Some(socket) = sockets.pop() {
            if let Some(number) = replication.open_link(now) {
                self.0.push(ReplicaSocket { number, socket, is_readable: true, interest: PollFlags::IN });
            }
        }
        self.0.retain_mut(|it| {
            let Some((link, _)) = replication.link(it.number) else { return false };
            let is_open = !it.is_readable || receive(&mut it.socket, link, 64 << 10).is_ok();
            if !is_open {
                replication.close_link(it.number);
            }
            is_open
        });
        core.step(now);

        let Some(replication) = &mut core.replication else { return };
        let mut must_step = false;
        self.0.retain_mut(|it| {
            let Some((link, is_dropped)) = replication.link(it.number) else { return false };
            let had_output = link.output_bytes();
            let is_open = send(&mut it.socket, link).is_ok() && !is_dropped;
            // A link that was full has room for more frames now.
            must_step |= !is_open || (had_output >= 1 << 20 && link.output_bytes() < had_output);
            it.interest.set(PollFlags::OUT, link.output_bytes() > 0);
            if !is_open {
                replication.close_link(it.number);
            }
            is_open
        });
        let mut polled: Vec<_> = self.0.iter().map(|it| PollFd::new(&it.socket, it.interest)).collect();
        bell.wait_with(&mut polled, if must_step { Duration::ZERO } else { replication.rest(now) });
        let events: Vec<_> = polled.iter().map(PollFd::revents).collect();
        for (it, events) in self.0.iter_mut().zip(events) {
            it.is_readable = !(events - PollFlags::OUT).is_empty();
        }
    }
}
