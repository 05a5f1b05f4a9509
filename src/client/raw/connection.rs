//! One connection with many requests in flight.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Error;
use crate::wire::Refusal;
use crate::wire::code::response;
use crate::wire::command::Command;
use crate::wire::frame::Prefix;
use crate::wire::header::Header;
use crate::wire::route::quote_number_keys;

const CONNECT_MAX: Duration = Duration::from_secs(3);
/// Longer than a broker holds a pull or waits for its disk.
const ANSWER_MAX: Duration = Duration::from_secs(30);
const QUEUED_MAX: usize = 64;

#[derive(Debug)]
pub struct Answer {
    pub header: Header,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn refusal(&self) -> Refusal {
        Refusal::new(self.header.code, &self.header.remark)
    }

    pub fn success(self) -> Result<Answer, Error> {
        if self.header.code == response::SUCCESS { Ok(self) } else { Err(self.refusal().into()) }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&quote_number_keys(&self.body))
            .map_err(|error| Error::Malformed(error.to_string()))
    }
}

struct Call {
    opaque: i32,
    frame: Vec<u8>,
    reply: oneshot::Sender<Answer>,
}

/// Dropping it closes the socket.
pub struct Connection {
    address: String,
    calls: mpsc::Sender<Call>,
    next_opaque: AtomicI32,
}

impl Connection {
    pub async fn open(address: &str) -> Result<Connection, Error> {
        let stream = Connection::connect(address).await?;
        let (calls, queued) = mpsc::channel(QUEUED_MAX);
        tokio::spawn(exchange(stream, queued));
        Ok(Connection { address: address.to_owned(), calls, next_opaque: AtomicI32::new(1) })
    }

    /// A bare socket, for callers that do their own framing.
    pub async fn connect(address: &str) -> Result<TcpStream, Error> {
        let connected =
            timeout(CONNECT_MAX, TcpStream::connect(address)).await.map_err(io::Error::from).flatten();
        connected
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|cause| Error::Unreachable { address: address.to_owned(), cause })
    }

    /// Sends the request that `finish` completes. An answer with an error code is still `Ok`.
    pub async fn call(&self, code: i32, finish: impl FnOnce(Command<'_>)) -> Result<Answer, Error> {
        let (opaque, mut frame) = (self.next_opaque.fetch_add(1, Relaxed), Vec::new());
        finish(Command::request(&mut frame, code, opaque));
        let (reply, answer) = oneshot::channel();
        let exchange = async {
            self.calls.send(Call { opaque, frame, reply }).await.ok()?;
            answer.await.ok()
        };
        let answer = timeout(ANSWER_MAX, exchange).await.map_err(|_| Error::Timeout(self.address.clone()))?;
        answer.ok_or_else(|| Error::Lost(self.address.clone()))
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    pub async fn closed(&self) {
        self.calls.closed().await;
    }
}

/// Ends on any fault. Its callers then find their reply dropped.
async fn exchange(mut stream: TcpStream, mut calls: mpsc::Receiver<Call>) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    let mut waiting = HashMap::<i32, oneshot::Sender<Answer>>::new();
    let (mut input, mut output) = (Vec::new(), io::Cursor::new(Vec::new()));
    loop {
        let is_writing = (output.position() as usize) < output.get_ref().len();
        input.reserve(16 << 10);
        tokio::select! {
            call = calls.recv(), if !is_writing => {
                let Some(Call { opaque, frame, reply }) = call else { return Ok(()) };
                if waiting.len() == waiting.capacity() {
                    waiting.retain(|_, reply| !reply.is_closed());
                }
                waiting.insert(opaque, reply);
                output = io::Cursor::new(frame);
            }
            written = writer.write_buf(&mut output), if is_writing => drop(written?),
            read = reader.read_buf(&mut input) => if read? == 0 {
                return Ok(());
            },
        }
        while let Some(prefix) = Prefix::decode(&input).map_err(io::Error::other)?
            && input.len() >= prefix.frame_end
        {
            let mut header = Header::default();
            header.decode(prefix, &input).map_err(io::Error::other)?;
            if let Some(reply) = header.is_response().then(|| waiting.remove(&header.opaque)).flatten() {
                // The caller may have stopped waiting.
                let _ =
                    reply.send(Answer { header, body: input[prefix.header_end..prefix.frame_end].to_vec() });
            }
            input.drain(..prefix.frame_end);
        }
    }
}
