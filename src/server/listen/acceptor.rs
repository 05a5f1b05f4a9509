//! The start of a connection on a client port: its first byte says whether it is TLS.
//!
//! The handshake is made here, on the control thread, so that it never holds up a shard's messages. The session then
//! goes with the socket to whoever serves it.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::cluster::certificates::Certificates;
use crate::net::Stream;
use crate::wire::command::Command;
use crate::wire::frame::{PREFIX_BYTES, Prefix};
use crate::wire::header::Header;

/// Java clients connect to name servers long before they ask them anything.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const HANDSHAKE_MAX: Duration = Duration::from_secs(10);
const REFUSED_HEADER_BYTES_MAX: usize = 16 << 10;

pub struct Acceptor {
    /// `None` is TLS off.
    certificates: Option<Arc<ArcSwap<Certificates>>>,
    is_enforcing: bool,
    turn: Mutex<()>,
}

impl Acceptor {
    pub fn new(certificates: Option<Arc<ArcSwap<Certificates>>>, is_enforcing: bool) -> Acceptor {
        Acceptor { certificates, is_enforcing, turn: Mutex::new(()) }
    }

    /// For the broker's port and the name server's.
    pub async fn admit(&self, socket: TcpStream) -> Option<Stream> {
        let peer = socket.peer_addr().ok()?;
        let patience = if self.is_enforcing { HANDSHAKE_MAX } else { SILENCE_MAX };
        let cause = match self.open(socket, patience).await {
            Ok(stream) if stream.tls().is_some() || !self.is_enforcing => return Some(stream),
            Ok(stream) => {
                let _ = timeout(HANDSHAKE_MAX, refuse_plain(stream)).await;
                "it does not use TLS".to_owned()
            }
            Err(error) if error.kind() == ErrorKind::Other => error.to_string(),
            Err(_) => return None,
        };
        tracing::info!(%peer, %cause, "closing a connection");
        None
    }

    /// For the HTTP port, whose health checks seldom speak TLS.
    pub async fn admit_either(&self, socket: TcpStream) -> Option<Stream> {
        self.open(socket, HANDSHAKE_MAX).await.ok()
    }

    /// Reaches another node's client port, on behalf of a client that does or does not use TLS.
    pub fn dial<'a>(
        &self,
        address: &'a str,
        is_tls: bool,
    ) -> impl Future<Output = io::Result<Stream>> + use<'a> {
        let trust = self.certificates.as_ref().filter(|_| is_tls).map(|it| it.load().trust.clone());
        async move { Stream::connect(address, trust.as_ref()).await }
    }

    async fn open(&self, socket: TcpStream, patience: Duration) -> io::Result<Stream> {
        let Some(certificates) = &self.certificates else { return Ok(Stream::plain(socket)) };
        if !timeout(patience, Stream::is_tls_offered(&socket)).await?? {
            return Ok(Stream::plain(socket));
        }
        // One begins in each round of the executor, so that thousands at once cannot starve the controller.
        let turn = self.turn.lock().await;
        tokio::task::yield_now().await;
        drop(turn);
        let config = certificates.load().server.clone();
        let accepted = timeout(HANDSHAKE_MAX, Stream::accept_tls(socket, config)).await;
        accepted.map_err(|_| io::Error::other("its TLS handshake has stalled"))?
    }
}

/// Answers the first request, so that its sender is told why.
async fn refuse_plain(mut stream: Stream) -> io::Result<()> {
    let (mut frame, mut header, mut answer) = (vec![0; PREFIX_BYTES], Header::default(), Vec::new());
    stream.read_exact(&mut frame).await?;
    let prefix = Prefix::decode(&frame).ok().flatten();
    let prefix =
        prefix.filter(|it| it.header_end <= REFUSED_HEADER_BYTES_MAX).ok_or(ErrorKind::InvalidData)?;
    frame.resize(prefix.header_end, 0);
    stream.read_exact(&mut frame[PREFIX_BYTES..]).await?;
    header.decode(prefix, &frame).map_err(io::Error::other)?;
    let error =
        crate::model::ErrorKind::Denied.because("this server takes only TLS: switch it on in the client");
    // Go would take a refused send-back for done.
    if let Some(opaque) = header.answer_to().filter(|_| !crate::engine::hides_failure(&header)) {
        Command::refusal(&mut answer, &error, opaque);
    }
    stream.write_all(&answer).await?;
    stream.shutdown().await?;
    // Closing on unread input would reset the connection, and might take the answer with it.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
