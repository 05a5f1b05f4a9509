//! The task behind a connection: it writes requests, and matches answers to them.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::Response;
use crate::net::Stream;
use crate::wire::unsupported::unsupported;
use crate::wire::{Command, Header, Prefix, response};

/// Requests are gathered into one write up to this size. The last may take it beyond.
const GATHER_BYTES: usize = 64 << 10;
/// The server's own requests go unanswered while this many bytes of answers wait for the socket.
const ANSWER_BYTES_MAX: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// A server that is asked and says nothing at all for longer than it may hold a pull is taken for dead.
const SILENCE_MAX: Duration = Duration::from_secs(35);

/// A sender's permit, of which the connection keeps a share for as long as the request is in flight.
pub type SharedPermit = Arc<dyn Send + Sync>;
/// Gets a connection's events. It runs on the connection's task, so it must not block.
pub type Listener = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// Something that happens on a connection and is not the response to a request.
pub enum Event<'a> {
    /// A server's own request, which wants no answer.
    Notice {
        address: &'a str,
        frame: Box<Response>,
    },
    /// A server's own request, which wants an answer. If the listener puts a body in `answer`, the answer is a success.
    /// Otherwise the request is refused as not supported.
    Question {
        frame: Box<Response>,
        answer: &'a mut Option<Vec<u8>>,
    },
    Closed,
}

/// An encoded request, with the permit that it holds.
pub struct Request {
    pub frame: Vec<u8>,
    pub permit: Option<SharedPermit>,
}

/// What a caller hands to the task: a request, and the channel for its response.
pub struct Call {
    pub opaque: i32,
    pub deadline: Instant,
    /// The caller owns the request. If it gives up, the bytes are freed even while the socket is stalled.
    pub request: Weak<Request>,
    pub reply: oneshot::Sender<Response>,
}

/// Serves the connection until it closes or fails. Callers that still wait then find their reply channel closed.
pub async fn run(stream: Stream, address: String, calls: mpsc::Receiver<Call>, listener: Option<Listener>) {
    let task = ConnectionTask {
        address: &address,
        listener: listener.as_ref(),
        in_flight: HashMap::new(),
        deadlines: BTreeSet::new(),
        silent_since: None,
        output: io::Cursor::default(),
        answer_bytes: 0,
    };
    if let Err(error) = task.run(stream, calls).await {
        tracing::debug!("the connection to {address} failed: {error}");
    }
    if let Some(listener) = listener {
        listener(Event::Closed);
    }
}

/// The state of a connection's task: the bytes to write, and the requests that have no response yet.
struct ConnectionTask<'a> {
    address: &'a str,
    listener: Option<&'a Listener>,
    /// The requests on the wire, each until its answer or its deadline.
    in_flight: HashMap<i32, InFlight>,
    deadlines: BTreeSet<(Instant, i32)>,
    /// When the first request was taken on since the server last said anything.
    silent_since: Option<Instant>,
    output: io::Cursor<Vec<u8>>,
    /// How much of `output` is answers to the server's own requests.
    answer_bytes: usize,
}

/// A request that has been passed to the socket and has no response yet.
struct InFlight {
    deadline: Instant,
    reply: oneshot::Sender<Response>,
    permit: Option<SharedPermit>,
}

impl ConnectionTask<'_> {
    async fn run(mut self, stream: Stream, mut calls: mpsc::Receiver<Call>) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut input = BytesMut::new();
        loop {
            let (is_writing, next_timeout) = (self.output.has_remaining(), self.next_timeout());
            input.reserve(READ_BYTES);
            tokio::select! {
                call = calls.recv(), if !is_writing => {
                    let Some(call) = call else { return Ok(()) };
                    self.enqueue(call);
                    while self.output.remaining() < GATHER_BYTES && let Ok(call) = calls.try_recv() {
                        self.enqueue(call);
                    }
                }
                written = writer.write_buf(&mut self.output), if is_writing => {
                    written?;
                    if !self.output.has_remaining() {
                        (self.output, self.answer_bytes) = (io::Cursor::default(), 0);
                    }
                }
                read = reader.read_buf(&mut input) => match read? {
                    0 => return Ok(()),
                    _ => self.handle_input(&mut input)?,
                },
                () = sleep_until(next_timeout.unwrap_or_else(Instant::now)), if next_timeout.is_some() => self.handle_timeout()?,
            }
        }
    }

    fn next_timeout(&self) -> Option<Instant> {
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        deadline.into_iter().chain(self.silent_since.map(|since| since + SILENCE_MAX)).min()
    }

    fn enqueue(&mut self, Call { opaque, deadline, request, reply }: Call) {
        let Some(request) = request.upgrade() else { return };
        self.output.get_mut().extend_from_slice(&request.frame);
        self.in_flight.insert(opaque, InFlight { deadline, reply, permit: request.permit.clone() });
        self.deadlines.insert((deadline, opaque));
        self.silent_since.get_or_insert_with(Instant::now);
    }

    fn handle_timeout(&mut self) -> io::Result<()> {
        let now = Instant::now();
        while let Some(&(_, opaque)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            self.in_flight.remove(&opaque);
        }
        match self.silent_since {
            Some(since) if now >= since + SILENCE_MAX => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(()),
        }
    }

    fn handle_input(&mut self, input: &mut BytesMut) -> io::Result<()> {
        self.silent_since = None;
        while let Some(prefix) = Prefix::decode(input).map_err(io::Error::other)?
            && input.len() >= prefix.frame_end
        {
            let mut header = Header::default();
            header.decode(prefix, input).map_err(io::Error::other)?;
            self.handle_frame(Response { header, body: input[prefix.header_end..prefix.frame_end].to_vec() });
            input.advance(prefix.frame_end);
        }
        Ok(())
    }

    fn handle_frame(&mut self, frame: Response) {
        let opaque = frame.header.opaque;
        if frame.header.is_response() {
            // An answer after its deadline finds nothing here.
            if let Some(InFlight { deadline, reply, permit }) = self.in_flight.remove(&opaque) {
                self.deadlines.remove(&(deadline, opaque));
                drop(permit);
                // The caller may have stopped waiting.
                let _ = reply.send(frame);
            }
        } else if frame.header.response_opaque().is_none() {
            if let Some(listener) = self.listener {
                listener(Event::Notice { address: self.address, frame: Box::new(frame) });
            }
        } else {
            self.answer(frame);
        }
    }

    fn answer(&mut self, frame: Response) {
        let (code, opaque, mut answer) = (frame.header.code, frame.header.opaque, None);
        if let Some(listener) = self.listener {
            listener(Event::Question { frame: Box::new(frame), answer: &mut answer });
        }
        if self.answer_bytes >= ANSWER_BYTES_MAX {
            return;
        }
        let output = self.output.get_mut();
        let start = output.len();
        match answer {
            Some(body) => Command::response(output, response::SUCCESS, opaque).body(&body),
            // This spares an admin tool the wait for its timeout.
            None => Command::refusal(output, &unsupported(code), opaque),
        }
        self.answer_bytes += output.len() - start;
    }
}
