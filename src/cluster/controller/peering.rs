//! Opens a connection between two nodes, at either end: TLS if it is on, the greeting, and the proofs.
//!
//! ```text
//! caller                          callee
//!   greeting, 32 random bytes  ─▶
//!                              ◀─  32 random bytes
//!   proof                      ─▶
//!                              ◀─  proof
//! ```
//!
//! Without a secret only the greeting is sent. A proof is an HMAC-SHA256 of who gives it, the greeting, both random
//! parts, the callee's address and the TLS session. So it is good for no other connection, and cannot be passed on.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac::{self, HMAC_SHA256, Key};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::peer::Greeting;
use crate::cluster::certificates::Certificates;
use crate::net::{Stream, TlsSession};

const CONNECT_MAX: Duration = Duration::from_millis(500);
const PROOFS_MAX: Duration = Duration::from_secs(1);
const CALLER: &[u8] = b"caller";
const CALLEE: &[u8] = b"callee";

/// Who this node is to its peers. The controller and the replica open every connection between nodes through it.
pub struct Peering {
    pub cluster: String,
    /// Our peer port, as the other nodes name it.
    pub address: String,
    pub secret: Option<PeerSecret>,
    /// With these, every link is encrypted.
    pub certificates: Option<Arc<ArcSwap<Certificates>>>,
}

/// What a connection between two nodes carries after its greeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Requests,
    Replication,
}

impl Peering {
    pub async fn connect(&self, address: &str, traffic: Traffic) -> io::Result<Stream> {
        let trust = self.certificates.as_ref().map(|it| it.load().trust.clone());
        let mut stream = timeout(CONNECT_MAX, Stream::connect(address, trust.as_ref())).await??;
        let is_replica = traffic == Traffic::Replication;
        let greeting = Greeting { cluster: self.cluster.clone(), is_replica }.encode(self.secret.is_some());
        let Some(PeerSecret(key)) = &self.secret else {
            return stream.write_all(&greeting).await.map(|()| stream);
        };
        let proofs = async {
            let opening = [&greeting[..], &random()?].concat();
            stream.write_all(&opening).await?;
            let challenge = read_32(&mut stream).await?;
            let facts = facts(&opening, &challenge, address, &stream)?;
            prove(&mut stream, key, CALLER, &facts).await?;
            verify(&mut stream, key, CALLEE, &facts).await
        };
        timeout(PROOFS_MAX, proofs).await??;
        Ok(stream)
    }

    /// Reads no further than the last proof. A refusal's kind is `Other`. The caller bounds the wait.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<(Stream, Traffic)> {
        let mut stream = match (Stream::is_tls_offered(&socket).await?, &self.certificates) {
            (true, Some(certificates)) => {
                let config = certificates.load().server.clone();
                Stream::accept_tls(socket, config).await?
            }
            (false, None) => Stream::plain(socket),
            (true, None) => return Err(io::Error::other("it uses TLS, and we have no --peer-tls")),
            (false, Some(_)) => return Err(io::Error::other("it does not use TLS, and we have --peer-tls")),
        };
        let greeting = Greeting::read(&mut stream, &self.cluster, self.secret.is_some()).await?;
        if let Some(PeerSecret(key)) = &self.secret {
            let opening = [&greeting.encode(true)[..], &read_32(&mut stream).await?].concat();
            let challenge = random()?;
            stream.write_all(&challenge).await?;
            let facts = facts(&opening, &challenge, &self.address, &stream)?;
            // In this order, so that a stranger is given nothing to test guesses against.
            verify(&mut stream, key, CALLER, &facts).await?;
            prove(&mut stream, key, CALLEE, &facts).await?;
        }
        Ok((stream, if greeting.is_replica { Traffic::Replication } else { Traffic::Requests }))
    }
}

/// The key from `--peer-secret-file`, which all the nodes of a cluster share.
#[derive(Clone)]
pub struct PeerSecret(Key);

impl PeerSecret {
    pub fn new(secret: &str) -> PeerSecret {
        PeerSecret(Key::new(HMAC_SHA256, secret.as_bytes()))
    }

    /// The secret of the account under which nodes register with each other's name servers.
    pub fn for_registration(&self) -> String {
        BASE64_STANDARD.encode(hmac::sign(&self.0, b"registration"))
    }
}

/// The bytes that both proofs cover. Only the last part has no length of its own, so no two sets of facts are alike.
fn facts(opening: &[u8], challenge: &[u8; 32], callee: &str, stream: &Stream) -> io::Result<Vec<u8>> {
    let binding = stream.tls().map_or(Ok([0; 32]), TlsSession::binding)?;
    Ok([opening, &challenge[..], &binding[..], callee.as_bytes()].concat())
}

async fn prove(stream: &mut Stream, key: &Key, role: &[u8], facts: &[u8]) -> io::Result<()> {
    stream.write_all(hmac::sign(key, &[role, facts].concat()).as_ref()).await
}

async fn verify(stream: &mut Stream, key: &Key, role: &[u8], facts: &[u8]) -> io::Result<()> {
    let proof = read_32(stream).await?;
    hmac::verify(key, &[role, facts].concat(), &proof)
        .map_err(|_| io::Error::other("it has another peer secret, or knows this node under another address"))
}

async fn read_32(stream: &mut Stream) -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(|_| ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// What the caller and the callee make of each other. `known_as` is the callee's own address, if it differs.
    async fn meet(caller: Option<&str>, callee: Option<&str>, known_as: Option<&str>) -> (bool, String) {
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = port.local_addr().unwrap().to_string();
        let node = |secret: Option<&str>| Peering {
            cluster: "c".into(),
            address: known_as.unwrap_or(&address).to_owned(),
            secret: secret.map(PeerSecret::new),
            certificates: None,
        };
        let (caller, callee) = (node(caller), node(callee));
        let accept = async { callee.accept(port.accept().await.unwrap().0).await };
        let (called, admitted) = tokio::join!(caller.connect(&address, Traffic::Replication), accept);
        (called.is_ok(), admitted.map_or_else(|error| error.to_string(), |_| "admitted".into()))
    }

    #[tokio::test]
    async fn only_the_same_secret_for_the_same_address_opens_a_link() {
        for secret in [None, Some("one")] {
            assert_eq!(meet(secret, secret, None).await, (true, "admitted".into()));
        }
        for (caller, callee, known_as, cause) in [
            (Some("one"), Some("two"), None, "another peer secret"),
            (Some("one"), Some("one"), Some("127.0.0.1:1"), "another address"),
            (Some("one"), None, None, "we have none"),
        ] {
            let (is_open, verdict) = meet(caller, callee, known_as).await;
            assert!(!is_open && verdict.contains(cause), "{verdict}");
        }
        assert!(meet(None, Some("one"), None).await.1.contains("it has no peer secret"));
    }

    #[tokio::test]
    async fn a_callee_that_returns_the_callers_own_proof_is_not_believed() {
        let port = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = port.local_addr().unwrap().to_string();
        let secret = Some(PeerSecret::new("one"));
        let caller = Peering { cluster: "c".into(), address: String::new(), secret, certificates: None };
        let mirror = async {
            let mut stream = Stream::plain(port.accept().await.unwrap().0);
            Greeting::read(&mut stream, "c", true).await.unwrap();
            for _ in 0..2 {
                let bytes = read_32(&mut stream).await.unwrap();
                stream.write_all(&bytes).await.unwrap();
            }
            stream
        };
        let (called, _stream) = tokio::join!(caller.connect(&address, Traffic::Requests), mirror);
        assert!(called.is_err_and(|error| error.to_string().contains("another peer secret")));
    }
}
