//! The load's sockets, and its sleep between their events.
//!
//! tokio rounds a sleep up to a millisecond, which is ten sends at 10,000 a second, so this calls the kernel itself.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::client::{Connection, Queue, Security};
use crate::net::{Detached, TlsSession};
use crate::wire::{Header, Prefix};

/// An input buffer starts at this. It grows to hold the longest frame, which is 16 MiB at most.
const INPUT_BYTES: usize = 64 << 10;
/// The most sockets that one wait reports.
const EVENTS_MAX: usize = 256;
/// The longest sleep, so that the load checks its timeouts and reports its progress at least this often.
const SLEEP_MAX: Duration = Duration::from_millis(20);

/// The non-blocking connections of a load, with their buffers, signing and TLS. They are numbered in the order in which
/// they were opened.
///
/// A socket that fails is *down* until it is given a new connection. Meanwhile it counts as blocked, and keeps what is
/// pushed to it.
pub struct Sockets {
    epoll: OwnedFd,
    sockets: Vec<Socket>,
    /// The name of each broker group that a socket leads to, and the address at which its primary was first found.
    pub brokers: Vec<(String, String)>,
    /// The sockets that have gone down, until the load deals with them.
    pub failed: Vec<usize>,
    /// Why the last one did.
    pub last_failure: Option<String>,
    security: Security,
    header: Header,
    /// Scratch space for answers that have been decrypted.
    spare: Vec<u8>,
}

/// Where a socket leads.
pub struct Peer {
    /// An index into [`Sockets::brokers`].
    pub broker: usize,
    pub address: String,
    /// When the connection was opened.
    pub opened: Duration,
}

/// One connection to a broker.
struct Socket {
    peer: Peer,
    /// `None` while the socket is down.
    stream: Option<TcpStream>,
    tls: Option<TlsSession>,
    input: Vec<u8>,
    /// `input[taken..filled]` is read and not yet handed out.
    taken: usize,
    filled: usize,
    /// Has no limit of its own: the producer and the consumer limit what they append.
    output: Vec<u8>,
    written: usize,
    /// The socket took only part of `output`, and `wait` writes the rest.
    is_blocked: bool,
    /// It is to get no new requests, because it will be closed once those in flight are answered.
    is_retired: bool,
}

impl Sockets {
    pub fn new(security: Security) -> io::Result<Sockets> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let (sockets, brokers, failed, spare) = Default::default();
        Ok(Sockets {
            epoll,
            sockets,
            brokers,
            failed,
            last_failure: None,
            security,
            header: Header::default(),
            spare,
        })
    }

    /// Connects to the primary that holds `queue`.
    pub async fn open(&mut self, queue: &Queue) -> Result<usize> {
        let Detached { socket: stream, tls, .. } =
            Connection::connect(&queue.address, &self.security).await?.detach()?;
        let broker = self.brokers.iter().position(|(name, _)| *name == queue.broker).unwrap_or_else(|| {
            self.brokers.push((queue.broker.clone(), queue.address.clone()));
            self.brokers.len() - 1
        });
        let socket = self.sockets.len();
        epoll::add(&self.epoll, &stream, EventData::new_u64(socket as u64), EventFlags::IN)?;
        self.sockets.push(Socket {
            peer: Peer { broker, address: queue.address.clone(), opened: Duration::ZERO },
            stream: Some(stream),
            tls,
            input: vec![0; INPUT_BYTES],
            taken: 0,
            filled: 0,
            output: Vec::new(),
            written: 0,
            is_blocked: false,
            is_retired: false,
        });
        Ok(socket)
    }

    pub fn peer(&self, socket: usize) -> &Peer {
        &self.sockets[socket].peer
    }

    /// Closes a socket, and forgets all that it had still to write and to hand out.
    pub fn fail(&mut self, number: usize, cause: &str) {
        let socket = &mut self.sockets[number];
        // Closing the descriptor also takes it out of the epoll set.
        if socket.stream.take().is_some() {
            socket.output.clear();
            socket.is_retired = false;
            (socket.taken, socket.filled, socket.written, socket.is_blocked) = (0, 0, 0, true);
            self.last_failure = Some(format!("the broker at {} {cause}", socket.peer.address));
            self.failed.push(number);
        }
    }

    /// Retires each socket that leads elsewhere than to the primary of its broker group, and returns those.
    pub fn retire_deposed(&mut self, primaries: &[String]) -> Vec<usize> {
        let mut retired = Vec::new();
        for (number, socket) in self.sockets.iter_mut().enumerate() {
            if socket.stream.is_some()
                && !socket.is_retired
                && socket.peer.address != primaries[socket.peer.broker]
            {
                socket.is_retired = true;
                retired.push(number);
            }
        }
        retired
    }

    pub fn is_retired(&self, socket: usize) -> bool {
        self.sockets[socket].is_retired
    }

    /// Gives a socket that is down its new connection, and writes what has been pushed meanwhile.
    pub fn restore(&mut self, number: usize, address: String, stream: Detached, now: Duration) -> Result<()> {
        epoll::add(&self.epoll, &stream.socket, EventData::new_u64(number as u64), EventFlags::IN)?;
        let socket = &mut self.sockets[number];
        socket.peer = Peer { broker: socket.peer.broker, address, opened: now };
        (socket.stream, socket.tls, socket.is_blocked) = (Some(stream.socket), stream.tls, false);
        self.flush(number)
    }

    /// Adds the one request that `encode` appends to the socket's output, and signs it if there is an account.
    pub fn push(&mut self, socket: usize, encode: impl FnOnce(&mut Vec<u8>)) {
        let output = &mut self.sockets[socket].output;
        let start = output.len();
        encode(output);
        if let Some(signer) = &self.security.signer {
            signer.sign(output, start, &mut self.header);
        }
    }

    pub fn output_bytes(&self, socket: usize) -> usize {
        self.sockets[socket].output.len()
    }

    pub fn is_blocked(&self, socket: usize) -> bool {
        self.sockets[socket].is_blocked || self.sockets[socket].is_retired
    }

    /// Writes as much of the output as the socket takes.
    pub fn flush(&mut self, number: usize) -> Result<()> {
        let socket = &mut self.sockets[number];
        if socket.output.is_empty() {
            return Ok(());
        }
        let Socket { stream: Some(stream), tls, output, written, .. } = socket else { return Ok(()) };
        match unless_blocked(write(stream, tls, &output[*written..])) {
            Ok(count) => *written += count.unwrap_or(0),
            Err(cause) => return self.lose(number, &cause),
        }
        if *written * 2 >= output.len() {
            output.drain(..std::mem::take(written));
        }
        let is_blocked = !output.is_empty();
        if is_blocked != socket.is_blocked {
            socket.is_blocked = is_blocked;
            let flags = if is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.epoll, &*stream, EventData::new_u64(number as u64), flags)?;
        }
        Ok(())
    }

    /// Sleeps until a socket is ready, but no longer than `limit` or [`SLEEP_MAX`]. Writes to the blocked sockets that
    /// have room again, and lists in `readable` the sockets to read.
    pub fn wait(&mut self, limit: Option<Duration>, readable: &mut Vec<usize>) -> Result<()> {
        readable.clear();
        let exactly = limit.filter(|&limit| limit < SLEEP_MAX);
        // epoll's own timeout is in milliseconds before Linux 5.11.
        if let Some(sleep) = exactly.filter(|sleep| !sleep.is_zero()) {
            match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&Timespec::try_from(sleep)?)) {
                Ok(0) | Err(Errno::INTR) => return Ok(()),
                result => result?,
            };
        }
        let sleep = Timespec::try_from(if exactly.is_some() { Duration::ZERO } else { SLEEP_MAX })?;
        let mut room = [MaybeUninit::uninit(); EVENTS_MAX];
        let (events, _) = match epoll::wait(&self.epoll, &mut room, Some(&sleep)) {
            Err(Errno::INTR) => return Ok(()),
            result => result?,
        };
        for &mut Event { flags, data, .. } in events {
            if flags.contains(EventFlags::OUT) {
                self.flush(data.u64() as usize)?;
            }
            if flags != EventFlags::OUT {
                readable.push(data.u64() as usize);
            }
        }
        Ok(())
    }

    /// Reads once. Take every whole frame before the next read.
    pub fn read(&mut self, number: usize) -> Result<()> {
        let socket = &mut self.sockets[number];
        let Some(stream) = &mut socket.stream else { return Ok(()) };
        if socket.taken > 0 {
            socket.input.copy_within(socket.taken..socket.filled, 0);
            socket.filled -= std::mem::take(&mut socket.taken);
        }
        if let Some(prefix) = Prefix::decode(&socket.input[..socket.filled])?
            && socket.input.len() < prefix.frame_end
        {
            socket.input.resize(prefix.frame_end.next_power_of_two(), 0);
        }
        match unless_blocked(stream.read(&mut socket.input[socket.filled..])) {
            Err(cause) => return self.lose(number, &cause),
            Ok(Some(0)) => self.fail(number, "closed the connection"),
            Ok(Some(count)) if let Some(session) = &mut socket.tls => {
                self.spare.clear();
                session.decrypt(&socket.input[socket.filled..][..count], &mut self.spare)?;
                let end = socket.filled + self.spare.len();
                socket.input.resize(socket.input.len().max(end), 0);
                socket.input[socket.filled..end].copy_from_slice(&self.spare);
                socket.filled = end;
            }
            Ok(count) => socket.filled += count.unwrap_or(0),
        }
        Ok(())
    }

    pub fn next_frame(&mut self, socket: usize) -> Result<Option<(Prefix, &[u8])>> {
        let socket = &mut self.sockets[socket];
        let rest = &socket.input[socket.taken..socket.filled];
        let Some(prefix) = Prefix::decode(rest)?.filter(|prefix| prefix.frame_end <= rest.len()) else {
            return Ok(None);
        };
        socket.taken += prefix.frame_end;
        Ok(Some((prefix, &rest[..prefix.frame_end])))
    }

    /// A connection that breaks is no error, because the load goes on with a new one.
    fn lose(&mut self, number: usize, cause: &io::Error) -> Result<()> {
        self.fail(number, &format!("broke the connection ({cause})"));
        Ok(())
    }
}

fn write(stream: &mut TcpStream, tls: &mut Option<TlsSession>, bytes: &[u8]) -> io::Result<usize> {
    let Some(session) = tls else { return stream.write(bytes) };
    let mut total = 0;
    while total < bytes.len()
        && let Poll::Ready(count) =
            session.poll_write(&bytes[total..], |slices| Poll::Ready(stream.write_vectored(slices)))?
    {
        total += count;
    }
    Ok(total)
}

/// Turns "would block" into `None`.
fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
        result => result.map(Some),
    }
}
