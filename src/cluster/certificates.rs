//! This node's certificate, and those that it trusts in other nodes and in name servers.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::NoServerSessionStorage;
use rustls::{Error, ServerConfig};

use crate::net::{Trust, certificates, provider};

/// Both sides of TLS for this node: `server` answers handshakes, and `trust` checks the nodes that it dials.
pub struct Certificates {
    pub server: Arc<ServerConfig>,
    pub trust: Trust,
}

impl Certificates {
    /// Takes PEM. `dialled_at` has the addresses at which other nodes, trusting what we trust, will ask for TLS.
    pub fn new(chain: &[u8], key: &[u8], trusted: &[u8], dialled_at: &[String]) -> Result<Certificates> {
        let chain = certificates(chain).context("--tls-cert is of no use")?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| anyhow!("--tls-key holds no private key in PEM form, or only an encrypted one"))?;
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain.clone(), key)
            .map_err(|error| match error {
                Error::InconsistentKeys(_) => {
                    anyhow!("--tls-key is not the key of the first certificate in --tls-cert")
                }
                Error::InvalidCertificate(_) => anyhow!("--tls-cert is of no use: {error}"),
                _ => anyhow!(
                    "--tls-key is of no use: give RSA of 2,048 to 4,096 bits, P-256, P-384 or Ed25519"
                ),
            })?;
        // Connections last, so resuming one would save little, and its table would need a lock.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;

        let trust = Trust::new(trusted).context("--tls-ca is of no use")?;
        for address in dialled_at {
            trust.check(&chain[0], &chain[1..], address).with_context(|| {
                format!("other nodes would not believe --tls-cert at {address}: it must name that host, be no CA's, and be in --tls-ca or signed by one that is")
            })?;
        }
        Ok(Certificates { server: Arc::new(server), trust })
    }
}
