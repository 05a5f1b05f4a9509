//! The load's sockets, and its sleep between their events.
//!
//! tokio rounds a sleep up to a millisecond, which is ten sends at 10,000 a second, so this calls the kernel itself.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::client::{Connection, Security};
use crate::net::{Detached, TlsSession};
use crate::wire::frame::Prefix;
use crate::wire::repeat::Decoder;

/// An input buffer starts at this. It grows to hold the longest frame, which is 16 MiB at most.
const INPUT_BYTES: usize = 64 << 10;
/// Sockets served in one turn.
const EVENTS_MAX: usize = 256;

/// Links are numbered in the order in which they were opened.
pub struct Links {
    epoll: OwnedFd,
    links: Vec<Link>,
    security: Security,
    decoder: Decoder,
    /// For requests that are being signed, and for answers that have been decrypted.
    spare: Vec<u8>,
}

struct Link {
    address: String,
    stream: TcpStream,
    tls: Option<TlsSession>,
    input: Vec<u8>,
    /// `input[taken..filled]` is read and not yet handed out.
    taken: usize,
    filled: usize,
    /// Whoever appends to it bounds it.
    output: Vec<u8>,
    written: usize,
    /// The frames of `output` up to here have been signed.
    signed: usize,
    /// The socket took only part of `output`, and `wait` writes the rest.
    is_blocked: bool,
}

impl Links {
    pub fn new(security: Security) -> io::Result<Links> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        Ok(Links { epoll, links: Vec::new(), security, decoder: Decoder::default(), spare: Vec::new() })
    }

    pub async fn open(&mut self, address: &str) -> anyhow::Result<usize> {
        let Detached { socket: stream, tls, .. } =
            Connection::connect(address, &self.security).await?.detach()?;
        let link = self.links.len();
        epoll::add(&self.epoll, &stream, EventData::new_u64(link as u64), EventFlags::IN)?;
        self.links.push(Link {
            address: address.to_owned(),
            stream,
            tls,
            input: vec![0; INPUT_BYTES],
            taken: 0,
            filled: 0,
            output: Vec::new(),
            written: 0,
            signed: 0,
            is_blocked: false,
        });
        Ok(link)
    }

    pub fn output(&mut self, link: usize) -> &mut Vec<u8> {
        &mut self.links[link].output
    }

    pub fn is_blocked(&self, link: usize) -> bool {
        self.links[link].is_blocked
    }

    /// Writes as much of the output as the socket takes.
    pub fn flush(&mut self, number: usize) -> anyhow::Result<()> {
        let link = &mut self.links[number];
        if link.output.is_empty() {
            return Ok(());
        }
        if let Some(signer) = &self.security.signer {
            self.spare.clear();
            self.spare.extend_from_slice(&link.output[link.signed..]);
            link.output.truncate(link.signed);
            let mut rest = &self.spare[..];
            while let Some(prefix) = Prefix::decode(rest)? {
                let start = link.output.len();
                link.output.extend_from_slice(rest.split_off(..prefix.frame_end).expect("frames come whole"));
                signer.sign(&mut link.output, start, &mut self.decoder);
            }
        }
        let result = link.write();
        link.written += link.unless_blocked(result)?.unwrap_or(0);
        if link.written * 2 >= link.output.len() {
            link.output.drain(..std::mem::take(&mut link.written));
        }
        link.signed = link.output.len();
        if link.is_blocked == link.output.is_empty() {
            link.is_blocked = !link.is_blocked;
            let flags = if link.is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&self.epoll, &link.stream, EventData::new_u64(number as u64), flags)?;
        }
        Ok(())
    }

    /// Sleeps until a socket is ready, or for `exactly` or else `roughly`. Lists in `readable` the links to read.
    pub fn wait(
        &mut self,
        exactly: Option<Duration>,
        roughly: Duration,
        readable: &mut Vec<usize>,
    ) -> anyhow::Result<()> {
        readable.clear();
        // epoll's own timeout is in milliseconds before Linux 5.11.
        if let Some(sleep) = exactly.filter(|sleep| !sleep.is_zero()) {
            match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&Timespec::try_from(sleep)?)) {
                Ok(0) | Err(Errno::INTR) => return Ok(()),
                result => result?,
            };
        }
        let sleep = Timespec::try_from(if exactly.is_some() { Duration::ZERO } else { roughly })?;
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
    pub fn read(&mut self, link: usize) -> anyhow::Result<()> {
        let link = &mut self.links[link];
        if link.taken > 0 {
            link.input.copy_within(link.taken..link.filled, 0);
            link.filled -= std::mem::take(&mut link.taken);
        }
        if let Some(prefix) = Prefix::decode(&link.input[..link.filled])?
            && link.input.len() < prefix.frame_end
        {
            link.input.resize(prefix.frame_end.next_power_of_two(), 0);
        }
        let result = link.stream.read(&mut link.input[link.filled..]);
        match link.unless_blocked(result)? {
            Some(0) => bail!("the broker at {} closed the connection: see its log", link.address),
            Some(count) if let Some(session) = &mut link.tls => {
                self.spare.clear();
                session.decrypt(&link.input[link.filled..][..count], &mut self.spare)?;
                let end = link.filled + self.spare.len();
                link.input.resize(link.input.len().max(end), 0);
                link.input[link.filled..end].copy_from_slice(&self.spare);
                link.filled = end;
            }
            count => link.filled += count.unwrap_or(0),
        }
        Ok(())
    }

    pub fn next_frame(&mut self, link: usize) -> anyhow::Result<Option<(Prefix, &[u8])>> {
        let link = &mut self.links[link];
        let rest = &link.input[link.taken..link.filled];
        let Some(prefix) = Prefix::decode(rest)?.filter(|prefix| prefix.frame_end <= rest.len()) else {
            return Ok(None);
        };
        link.taken += prefix.frame_end;
        Ok(Some((prefix, &rest[..prefix.frame_end])))
    }
}

impl Link {
    fn write(&mut self) -> io::Result<usize> {
        let Link { stream, tls, output, written, .. } = self;
        let Some(session) = tls else { return stream.write(&output[*written..]) };
        let mut total = 0;
        while *written + total < output.len()
            && let Poll::Ready(count) = session.poll_write(&output[*written + total..], |slices| {
                Poll::Ready(stream.write_vectored(slices))
            })?
        {
            total += count;
        }
        Ok(total)
    }

    fn unless_blocked(&self, result: io::Result<usize>) -> anyhow::Result<Option<usize>> {
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
            result => result
                .map(Some)
                .with_context(|| format!("the connection to the broker at {} failed", self.address)),
        }
    }
}
