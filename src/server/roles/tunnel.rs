//! An encrypted replication link, as a socket that carries plaintext.
//!
//! A thread of its own does the cipher work at each end, so that it runs beside the syncs of the flush core or the
//! replica instead of between them.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use tokio::io::{BufReader, copy_buf, split};

use crate::net::{Detached, Stream};

const BUFFER_BYTES: usize = 64 << 10;

/// Returns a non-blocking socket that is good for reading, writing and polling. For a TLS stream it starts the
/// thread, which ends when either side closes. `held` is kept as long as that thread runs.
pub fn open(stream: Stream, held: impl Send + 'static) -> io::Result<TcpStream> {
    let far = stream.detach()?;
    if far.tls.is_none() {
        return Ok(far.socket);
    }
    let (theirs, near) = UnixStream::pair()?;
    theirs.set_nonblocking(true)?;
    near.set_nonblocking(true)?;
    thread::Builder::new().name("tunnel".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
        if let Err(error) = runtime.and_then(|runtime| runtime.block_on(carry(far, near))) {
            tracing::debug!(%error, "an encrypted link has ended");
        }
        drop(held);
    })?;
    Ok(OwnedFd::from(theirs).into())
}

async fn carry(far: Detached, near: UnixStream) -> io::Result<u64> {
    let (from_far, mut to_far) = split(Stream::attach(far)?);
    let (from_near, mut to_near) = tokio::net::UnixStream::from_std(near)?.into_split();
    let mut from_far = BufReader::with_capacity(BUFFER_BYTES, from_far);
    let mut from_near = BufReader::with_capacity(BUFFER_BYTES, from_near);
    tokio::select! {
        ended = copy_buf(&mut from_far, &mut to_near) => ended,
        ended = copy_buf(&mut from_near, &mut to_far) => ended,
    }
}
