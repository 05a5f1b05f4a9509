//! Serves the peer port. Another node's requests go to the controller, and a replica's link to the flush core.

use std::io::ErrorKind;
use std::mem::replace;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_queue::SegQueue;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::timeout;

use super::tunnel;
use crate::cluster::Controller;
use crate::cluster::controller::peering::Traffic;
use crate::runtime::Doorbell;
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
    let last_refusal = Arc::new(Mutex::new(String::new()));
    ports::serve(port, Arc::new(Semaphore::new(CONNECTIONS_MAX)), |socket, slot, number| {
        let (controller, mut sinks, last_refusal) = (controller.clone(), sinks.clone(), last_refusal.clone());
        async move {
            let peer = socket.peer_addr().ok();
            match timeout(GREETING_MAX, controller.peering.accept(socket)).await {
                Ok(Ok((stream, Traffic::Requests))) => _ = controller.serve(stream, number).await,
                Ok(Ok((stream, Traffic::Replication))) => {
                    // A replica may hear of our election before we have opened the log.
                    if let Ok(Ok(sink)) = timeout(GREETING_MAX, sinks.wait_for(Option::is_some)).await
                        && let Some(sink) = &*sink
                        && let Ok(socket) = tunnel::open(stream, slot)
                    {
                        sink.sockets.push(socket);
                        sink.bell.ring();
                    }
                }
                Ok(Err(error)) if error.kind() == ErrorKind::Other => {
                    // A peer that is refused tries again and again, so one cause is logged only once in a row.
                    let last = replace(&mut *last_refusal.lock().await, error.to_string());
                    if last != error.to_string() {
                        tracing::warn!(?peer, cause = %error, "refused a peer");
                    }
                }
                _ => {}
            }
        }
    })
    .await
}
