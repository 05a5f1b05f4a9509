//! The default VIP port, which serves exactly as the broker's port does.
//!
//! Java clients 4.3.0 to 4.5.0 and RocketMQ's dashboard dial the port in a route less two, which they call the "VIP
//! channel". Nobody chose that port, so it must never keep a broker from starting: if it is taken we do without it,
//! and if another broker on this host is configured to use it, we give it up.
//!
//! The other broker asks for it by connecting to an abstract Unix socket that is named after the port. Such names have
//! the same scope as ports, which is the network namespace, and they vanish with their process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

/// How long a starting broker waits for another to give the port up.
const RELEASE_MAX: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Where clients look for the VIP port of a broker that listens on `broker`.
pub fn default_address(broker: SocketAddr) -> Option<SocketAddr> {
    let mut address = broker;
    address.set_port(broker.port().checked_sub(2).filter(|&port| port > 0)?);
    Some(address)
}

pub fn warn_of_absence(cause: impl std::fmt::Display) {
    tracing::warn!(
        "there is no VIP port, because {cause}. Java clients 4.3.0 to 4.5.0 and RocketMQ's dashboard dial the broker's \
         port less two: if you have any, change --listen. If not, --vip-listen off ends this warning"
    );
}

/// The socket on which other brokers ask for our default VIP port.
pub struct Offer {
    address: SocketAddr,
    /// `None` if the system refuses us one. The port is then ours for good.
    requests: Option<UnixListener>,
}

impl Offer {
    /// Make it before binding the port, so that whoever finds the port taken can also ask for it.
    pub fn new(address: SocketAddr) -> Offer {
        let requests = UnixListener::bind(socket_name(address))
            .inspect_err(|error| tracing::debug!(%error, "cannot offer the VIP port to other brokers"));
        Offer { address, requests: requests.ok() }
    }

    /// Runs `serving`, which owns the port, until another broker asks for it. Open connections outlast that.
    pub async fn serve_until_asked(self, serving: impl Future<Output = ()>) {
        let Some(requests) = &self.requests else { return serving.await };
        let request = tokio::select! {
            () = serving => return,
            request = next_request(requests) => request,
        };
        // The port is closed by now, and closing the request says so.
        drop(request);
        warn_of_absence(format_args!("another broker on this host is configured to use {}", self.address));
    }
}

/// Only our own user and root may ask, or any user could take the port and pose as this broker.
async fn next_request(requests: &UnixListener) -> UnixStream {
    let allowed = [0, rustix::process::geteuid().as_raw()];
    loop {
        match requests.accept().await {
            Ok((request, _)) if request.peer_cred().is_ok_and(|peer| allowed.contains(&peer.uid())) => {
                return request;
            }
            Ok(_) => {}
            // Out of descriptors, most likely. Trying again at once would spin.
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }
}

/// Asks any broker whose default VIP port is in the way of `address` to give it up, and waits for that.
pub async fn ask_for(address: SocketAddr) {
    let mut hosts: Vec<IpAddr> =
        vec![address.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    if address.ip().is_unspecified() {
        hosts.extend([IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]);
    }
    for host in hosts {
        let ask = async {
            let mut request = UnixStream::connect(socket_name((host, address.port()).into())).await?;
            request.read(&mut [0]).await
        };
        // Binding the port again shows whether it has worked.
        let _ = timeout(RELEASE_MAX, ask).await;
    }
}

/// The leading zero byte makes the name abstract.
fn socket_name(address: SocketAddr) -> String {
    format!("\0kerolox-vip-{}-{}", address.ip(), address.port())
}
