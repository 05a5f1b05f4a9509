//! Serves the peer port. Another node's requests go to the controller, and a replica's link to the flush core.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::tunnel;
use crate::cluster::controller::Controller;
use crate::runtime::doorbell::Doorbell;
use crate::server::listen::ports;

const CONNECTIONS_MAX: usize = 1024;
const GREETING_MAX: Duration = Duration::from_secs(5);

/// Where the replicas' sockets wait for the flush core of a primary, and the bell that wakes it.
#[derive(Clone)]
pub struct LinkSink {
    pub sockets: Arc<SegQueue<std::net::TcpStream>>,
    pub bell: Arc<Doorbell>,
}

/// `sinks` holds a sink while this node is a primary.
pub async fn serve(port: TcpListener, controller: Arc<Controller>, sinks: watch::Receiver<Option<LinkSink>>) {
    let last_refusal = watch::Sender::new(String::new());
    ports::serve(port, Arc::new(Semaphore::new(CONNECTIONS_MAX)), |socket, slot, number| {
        let (controller, mut sinks, last_refusal) = (controller.clone(), sinks.clone(), last_refusal.clone());
        async move {
            let peer = socket.peer_addr().ok();
            let (stream, greeting) =
                timeout(GREETING_MAX, controller.peering.accept(socket)).await?.inspect_err(|error| {
                    // A peer that is refused tries again and again, so the same cause is logged only once in a row.
                    if error.kind() == ErrorKind::Other
                        && last_refusal.send_replace(error.to_string()) != error.to_string()
                    {
                        tracing::warn!(?peer, cause = %error, "refused a peer");
                    }
                })?;
            if !greeting.is_replica {
                return controller.serve(stream, number).await;
            }
            // A replica may hear of our election before we have opened the log.
            if let Ok(sink) = timeout(GREETING_MAX, sinks.wait_for(Option::is_some)).await?
                && let Some(sink) = &*sink
            {
                sink.sockets.push(tunnel::open(stream, slot)?);
                sink.bell.ring();
            }
            io::Result::Ok(())
        }
    })
    .await
}
