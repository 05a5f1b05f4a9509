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

/// Runs `handle` as a task for each connection, with its slot and its number. An error ends only that connection.
pub async fn serve<F: Future<Output = io::Result<()>> + Send + 'static>(
    listener: TcpListener,
    slots: Arc<Semaphore>,
    handle: impl Fn(TcpStream, OwnedSemaphorePermit, u64) -> F,
) {
    for number in 1.. {
        let (socket, slot) = accept(&listener, &slots).await;
        tokio::spawn(handle(socket, slot, number));
    }
}

/// The next connection for which there is a slot. Those for which there is none are closed at once.
pub async fn accept(listener: &TcpListener, slots: &Arc<Semaphore>) -> (TcpStream, OwnedSemaphorePermit) {
    let mut has_warned = false;
    loop {
        let fault =
            match listener.accept().await.map(|(stream, _)| (stream, slots.clone().try_acquire_owned())) {
                Ok((stream, Ok(slot))) if stream.set_nodelay(true).is_ok() => return (stream, slot),
                Ok((_, Ok(_))) => continue,
                Ok((_, Err(_))) => "the limit on connections is reached".to_owned(),
                Err(error) => {
                    // Out of descriptors, most likely. Trying again at once would spin.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    error.to_string()
                }
            };
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(fault, port = ?listener.local_addr().ok(), "turning connections away");
        }
    }
}
