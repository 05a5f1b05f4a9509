//! Moves a replication link's bytes through its non-blocking socket, at either end.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use crossbeam_queue::SegQueue;
use rustix::event::{PollFd, PollFlags};

use crate::flush::FlushCore;
use crate::flush::link::Link;
use crate::runtime::doorbell::Doorbell;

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

/// The flush core's sockets, with the number of each one's link and whether it has something to read.
#[derive(Default)]
pub struct ReplicaSockets(Vec<(u64, TcpStream, bool)>);

impl ReplicaSockets {
    /// Steps the flush core once, and then waits until there is more to do.
    pub fn turn(&mut self, core: &mut FlushCore, arrivals: &SegQueue<TcpStream>, bell: &Doorbell) {
        let now = Instant::now();
        let Some(replication) = &mut core.replication else {
            if !core.step(now) {
                bell.wait(core.rest());
            }
            return;
        };
        while let Some(socket) = arrivals.pop() {
            self.0.extend(replication.open_link(now).map(|number| (number, socket, true)));
        }
        self.0.retain_mut(|(number, socket, is_readable)| {
            let is_open = replication
                .link(*number)
                .is_some_and(|(link, _)| !*is_readable || receive(socket, link, 64 << 10).is_ok());
            (!is_open).then(|| replication.close_link(*number)).is_none()
        });
        core.step(now);

        let Some(replication) = &mut core.replication else { return };
        let (mut interests, mut must_step) = (Vec::new(), false);
        self.0.retain_mut(|(number, socket, _)| {
            let Some((link, is_dropped)) = replication.link(*number) else { return false };
            let had_output = link.output_bytes();
            let is_open = send(socket, link).is_ok() && !is_dropped;
            // A link that was full has room for more frames now.
            must_step |= !is_open || (had_output >= 1 << 20 && link.output_bytes() < had_output);
            interests.extend(is_open.then_some(if link.output_bytes() > 0 {
                PollFlags::IN | PollFlags::OUT
            } else {
                PollFlags::IN
            }));
            (!is_open).then(|| replication.close_link(*number)).is_none()
        });
        let mut polled: Vec<_> =
            self.0.iter().zip(interests).map(|((_, socket, _), flags)| PollFd::new(socket, flags)).collect();
        bell.wait_with(&mut polled, if must_step { Default::default() } else { replication.rest(now) });
        let readable: Vec<_> =
            polled.iter().map(|socket| !(socket.revents() - PollFlags::OUT).is_empty()).collect();
        self.0.iter_mut().zip(readable).for_each(|(socket, is_readable)| socket.2 = is_readable);
    }
}
