//! Carries one client's frames to the primary and back.
//!
//! When the primary changes, the next request goes to the new one, while the old one's answers still come through.
//! So a connection never stays tied to a node that has stopped or frozen.
//!
//! Frames keep their signatures, so the primary judges the real caller, and they stay encrypted if they came so.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, BufWriter, ReadHalf, WriteHalf, split};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::acceptor::Acceptor;
use crate::net::Stream;
use crate::remoting::framing::copy_frame;

const IDLE_MAX: Duration = Duration::from_secs(120);
/// For the rest of a frame, once it has begun. A send waits no longer for its commit.
const FRAME_MAX: Duration = Duration::from_secs(15);
/// Lets the requests that went the old way arrive before any that go the new way.
const SWITCH_PAUSE: Duration = Duration::from_millis(200);

/// Relays until either side closes. `first` is a connection to the primary, with its address. `primary_now` gives
/// the address that serves, if one does.
pub async fn relay(
    client: Stream,
    first: (Stream, String),
    acceptor: &Acceptor,
    primary_now: impl Fn() -> Option<String>,
) -> io::Result<()> {
    let (is_tls, (from_client, to_client)) = (client.tls().is_some(), split(client));
    let mut from_client = BufReader::new(from_client);
    let (to_client, mut responses) = (Arc::new(Mutex::new(BufWriter::new(to_client))), JoinSet::new());
    let (mut next, mut earlier) = (first, None);
    loop {
        let (primary, address) = next;
        let (from_primary, to_primary) = split(primary);
        let current = responses.spawn(copy_responses(from_primary, to_client.clone())).id();
        let mut to_primary = BufWriter::new(to_primary);
        next = loop {
            tokio::select! {
                arrived = timeout(IDLE_MAX, from_client.fill_buf()) => if arrived??.is_empty() {
                    return Ok(());
                },
                Some(ended) = responses.join_next_with_id() => match ended? {
                    (id, outcome) if id == current || outcome.is_err() => return outcome,
                    _ => continue,
                },
            }
            if let Some(moved) = primary_now().filter(|serving| *serving != address) {
                to_primary.flush().await?;
                sleep(SWITCH_PAUSE).await;
                let primary = timeout(FRAME_MAX, acceptor.dial(&moved, is_tls)).await??;
                break (primary, moved);
            }
            timeout(FRAME_MAX, copy_frame(&mut from_client, &mut to_primary)).await??;
        };
        // Closing this connection would cancel the responses that are still to come, so only the one before is closed.
        if let Some(mut oldest) = earlier.replace(to_primary) {
            let _ = oldest.get_mut().shutdown().await;
        }
    }
}

/// Ends without an error between two frames, and with one if the client has been sent only part of a frame.
async fn copy_responses(
    from_primary: ReadHalf<Stream>,
    to_client: Arc<Mutex<BufWriter<WriteHalf<Stream>>>>,
) -> io::Result<()> {
    let mut from_primary = BufReader::new(from_primary);
    while let Ok(Ok([_, ..])) = timeout(IDLE_MAX, from_primary.fill_buf()).await {
        timeout(FRAME_MAX, copy_frame(&mut from_primary, &mut *to_client.lock().await)).await??;
    }
    Ok(())
}
