//! Binds ports, and accepts connections up to a limit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const BACKLOG: u32 = 4096;

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Runs `handle` as a task for each connection, with its slot and its number. Connections for which there is no slot
/// are closed at once.
pub async fn serve<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    slots: Arc<Semaphore>,
    handle: impl Fn(TcpStream, OwnedSemaphorePermit, u64) -> F,
) {
    let mut has_warned = false;
    for number in 1.. {
        let fault = match listener.accept().await {
            Ok((socket, _)) if let Ok(slot) = slots.clone().try_acquire_owned() => {
                if socket.set_nodelay(true).is_ok() {
                    tokio::spawn(handle(socket, slot, number));
                    has_warned = false;
                }
                continue;
            }
            Ok(_) => "the limit on connections is reached".to_owned(),
            Err(error) => {
                // Out of descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(50)).await;
                error.to_string()
            }
        };
        if !has_warned {
            tracing::warn!(fault, port = ?listener.local_addr().ok(), "turning connections away");
        }
        has_warned = true;
    }
}
