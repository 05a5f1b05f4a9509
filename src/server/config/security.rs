//! Turns the options for access control and TLS into what each port needs, and refuses to leave one open by mistake.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;

use super::Config;
use super::options::{Options, TlsMode};
use super::reload::{Reloader, as_text, read, read_bytes, read_secret};
use super::rocketmq_files;
use super::token::Token;
use crate::client::Security;
use crate::cluster::SecuritySources;
use crate::cluster::announcer::SecuritySource;
use crate::cluster::certificates::Certificates;
use crate::cluster::controller::peering::{PeerSecret, Peering};
use crate::net::Trust;
use crate::security::{AccountsFile, Directory, PEER_ACCOUNT};

/// The least length of the peer secret and the token. An account's secret may have come from RocketMQ, and has none.
const SECRET_BYTES_MIN: usize = 16;

/// A value that follows its file, or `None` if its option is not set.
type Reloaded<T> = Option<Arc<ArcSwap<T>>>;

/// The accounts, certificates and secrets with which this node checks its callers and proves itself to others.
pub struct SecurityConfig {
    pub accounts: Option<Arc<Directory>>,
    pub token: Reloaded<Token>,
    /// For the connections of clients.
    pub certificates: Reloaded<Certificates>,
    /// `None` for a standalone broker.
    pub peering: Option<Arc<Peering>>,
    /// How we register with the other nodes' name servers, and with the outside ones.
    pub sources: SecuritySources,
}

impl SecurityConfig {
    /// Fails on a bad file. From then on the files are watched.
    pub fn load(config: &Config) -> Result<SecurityConfig> {
        let options = &config.options;
        check(options)?;
        let mut reloader = Reloader::default();
        let secret = match &options.peer_secret_file {
            Some(path) => Some(PeerSecret::new(&read_secret(path, "--peer-secret-file", SECRET_BYTES_MIN)?)),
            None => None,
        };
        let registration = secret.as_ref().map(PeerSecret::for_registration);

        let accounts = options.acl_file.clone().map(|path| {
            let directory = Arc::new(Directory::new(
                &options.cluster_name,
                &options.broker_name,
                registration.as_deref(),
            ));
            let target = directory.clone();
            let load = reloader.watch("accounts", vec![path.clone()], move || {
                let bytes = read_bytes(&path, "--acl-file")?;
                rocketmq_files::refuse(&bytes)
                    .with_context(|| format!("cannot use --acl-file {}", path.display()))?;
                let file = AccountsFile::parse(&as_text(bytes, &path, "--acl-file")?);
                target.set_file(file.with_context(|| format!("cannot use --acl-file {}", path.display()))?);
                Ok(())
            });
            load.map(|_| directory)
        });
        let token = options.http_token_file.clone().map(|path| {
            reloader.watch("HTTP token", vec![path.clone()], move || {
                read_secret(&path, "--http-token-file", SECRET_BYTES_MIN).map(|token| Token::new(&token))
            })
        });
        let (accounts, token) = (accounts.transpose()?, token.transpose()?);
        let certificates = watch_certificates(config, &mut reloader)?;
        let to_outside = to_outside(options, &mut reloader)?;
        reloader.start()?;

        let peering = config.cluster.as_ref().map(|cluster| Peering {
            cluster: options.cluster_name.clone(),
            address: cluster.address.clone(),
            name: cluster.name.clone(),
            is_address_guessed: cluster.is_address_guessed,
            secret,
            certificates: certificates.clone().filter(|_| options.peer_tls),
        });
        warnings(options).iter().for_each(|warning| tracing::warn!("{warning}"));
        let certificates = certificates.filter(|_| options.tls_mode() != TlsMode::Off);
        let sources =
            SecuritySources { to_peers: to_peers(options, registration, certificates.clone()), to_outside };
        Ok(SecurityConfig { accounts, token, certificates, peering: peering.map(Arc::new), sources })
    }
}

/// Fails on options that need one another.
fn check(options: &Options) -> Result<()> {
    let (has_certificate, has_secret) = (options.tls_cert.is_some(), options.peer_secret_file.is_some());
    ensure!(has_certificate == options.tls_key.is_some(), "--tls-cert and --tls-key go together");
    ensure!(
        has_certificate || (options.tls_mode() == TlsMode::Off && !options.peer_tls),
        "--tls and --peer-tls need a certificate: add --tls-cert and --tls-key"
    );
    ensure!(
        options.tls_client_ca.is_none() || (options.acl_file.is_some() && options.tls_mode() != TlsMode::Off),
        "--tls-client-ca needs TLS, and an --acl-file whose accounts name their certificates"
    );
    if options.peers.is_some() {
        ensure!(
            has_secret || (options.acl_file.is_none() && !options.peer_tls),
            "anyone could copy the log through the peer port: with --acl-file or --peer-tls, give every node the same --peer-secret-file"
        );
    } else {
        ensure!(
            !has_secret && !options.peer_tls,
            "--peer-secret-file and --peer-tls are for a cluster: add --peers"
        );
    }
    ensure!(
        options.namesrv_access_key.is_some() == options.namesrv_secret_file.is_some(),
        "--namesrv-access-key and --namesrv-secret-file go together"
    );
    Ok(())
}

/// A node that only permits TLS tries both ways, so that a cluster can move from off to enforcing one node at a time.
fn registers_by_tls(options: &Options) -> bool {
    options.tls_mode() == TlsMode::Enforcing
        || (options.tls_mode() == TlsMode::Permissive && options.peer_tls)
}

fn watch_certificates(config: &Config, reloader: &mut Reloader) -> Result<Reloaded<Certificates>> {
    let options = &config.options;
    let Some((chain, key)) = options.tls_cert.clone().zip(options.tls_key.clone()) else { return Ok(None) };
    let trusted = options.tls_ca.clone().unwrap_or_else(|| chain.clone());
    let mut dialled_at = Vec::new();
    if let Some(cluster) = &config.cluster {
        dialled_at.extend((options.tls_mode() != TlsMode::Off).then(|| config.local.address.clone()));
        dialled_at.extend(cluster.name_server.clone().filter(|_| registers_by_tls(options)));
        dialled_at.extend(options.peer_tls.then(|| cluster.address.clone()));
    }
    let client_ca = options.tls_client_ca.clone();
    let paths = [&chain, &key, &trusted].into_iter().chain(&client_ca).cloned().collect();
    let load = move || {
        let (chain, key, trusted) =
            (read(&chain, "--tls-cert")?, read(&key, "--tls-key")?, read(&trusted, "--tls-ca")?);
        let client_ca = client_ca.as_ref().map(|path| read(path, "--tls-client-ca")).transpose()?;
        Certificates::new(
            chain.as_bytes(),
            key.as_bytes(),
            trusted.as_bytes(),
            client_ca.as_deref().map(str::as_bytes),
            &dialled_at,
        )
    };
    reloader.watch("certificates", paths, load).map(Some)
}

/// A node that may register without TLS uses it for every second attempt.
fn to_peers(options: &Options, secret: Option<String>, tls: Reloaded<Certificates>) -> SecuritySource {
    let only_by_tls = registers_by_tls(options);
    let signed = secret.map(|secret| Security::default().account(PEER_ACCOUNT, &secret)).unwrap_or_default();
    Arc::new(move |failures| match &tls {
        Some(it) if only_by_tls || failures % 2 == 1 => {
            Security { trust: Some(it.load().trust.clone()), ..signed.clone() }
        }
        _ => signed.clone(),
    })
}

fn to_outside(options: &Options, reloader: &mut Reloader) -> Result<SecuritySource> {
    let account = options.namesrv_access_key.clone().zip(options.namesrv_secret_file.clone());
    let trusted = options.namesrv_ca_file.clone();
    let paths = Vec::from_iter(options.namesrv_secret_file.iter().chain(&trusted).cloned());
    if paths.is_empty() {
        return Ok(Arc::new(|_| Security::default()));
    }
    let security = reloader.watch("credentials for --namesrv", paths, move || {
        let mut security = Security::default();
        if let Some((access_key, path)) = &account {
            security = security.account(access_key, &read_secret(path, "--namesrv-secret-file", 1)?);
        }
        if let Some(path) = &trusted {
            let trust = Trust::new(read(path, "--namesrv-ca-file")?.as_bytes());
            security.trust = Some(trust.context("--namesrv-ca-file is of no use")?);
        }
        Ok(security)
    })?;
    Ok(Arc::new(move |_| Security::clone(&security.load())))
}

/// Fails if a port would be open to strangers, unless `--allow-anonymous` says that this is meant.
pub fn check_exposure(options: &Options) -> Result<()> {
    let exposures = exposures(options);
    ensure!(
        exposures.is_empty() || options.allow_anonymous,
        "{}\nIf everyone who can reach this machine is trusted, add --allow-anonymous instead, or set KEROLOX_ALLOW_ANONYMOUS=true.",
        exposures.join("\n")
    );
    Ok(())
}

/// For each kind of port that is beyond loopback and unguarded, the danger and its remedy.
fn exposures(options: &Options) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(address) = outward_client_port(options).filter(|_| options.acl_file.is_none()) {
        found.push(format!("there is no access control, so anyone who can reach {address} can send, read and delete everything: add --acl-file"));
    }
    let peer_port = options.peers.as_ref().map(|_| options.peer_listen());
    if let Some(address) = peer_port.filter(is_outward).filter(|_| options.peer_secret_file.is_none()) {
        found.push(format!("peers are not authenticated, so anyone who can reach {address} can copy the log or take over: add --peer-secret-file"));
    }
    if let Some(address) =
        options.http_listen.0.filter(is_outward).filter(|_| options.http_token_file.is_none())
    {
        found.push(format!("anyone who can reach {address} can see the names and figures of topics and groups: add --http-token-file"));
    }
    found
}

fn warnings(options: &Options) -> Vec<String> {
    let mut warnings = exposures(options);
    if let Some(address) = outward_client_port(options)
        && options.acl_file.is_some()
        && options.tls_mode() != TlsMode::Enforcing
    {
        warnings.push(format!("TLS is not enforced, so anyone who can see the traffic to {address} can read it and reuse its signatures: add --tls-cert and --tls-key"));
    }
    warnings
}

/// The default VIP port has the host of `--listen`, and the default gRPC port is on loopback, so only chosen ones need a look.
fn outward_client_port(options: &Options) -> Option<SocketAddr> {
    outward_broker_port(options).or(options.namesrv_listen.0.filter(is_outward))
}

/// A port beyond loopback at which messages can be pulled.
pub fn outward_broker_port(options: &Options) -> Option<SocketAddr> {
    let [vip, grpc] = [options.vip_listen, options.grpc_listen].map(|port| port.and_then(|port| port.0));
    [Some(options.listen), vip, grpc].into_iter().flatten().find(is_outward)
}

fn is_outward(address: &SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn each_port_beyond_loopback_draws_a_warning_until_it_is_guarded() {
        for (flags, remedy) in [
            ("--listen [::1]:1 --peers 127.0.0.1:1", None),
            ("--listen 0.0.0.0:1", Some("add --acl-file")),
            ("--grpc-listen 0.0.0.0:1", Some("add --acl-file")),
            ("--namesrv-listen [::]:1 --tls-cert c", Some("add --acl-file")),
            ("--listen 0.0.0.0:1 --acl-file a --tls-cert c --tls permissive", Some("TLS is not enforced")),
            ("--listen 0.0.0.0:1 --acl-file a --tls-cert c", None),
            ("--peers 127.0.0.1:1 --peer-listen 0.0.0.0:1", Some("add --peer-secret-file")),
            ("--peers 127.0.0.1:1 --peer-listen 0.0.0.0:1 --peer-secret-file s", None),
            ("--http-listen 0.0.0.0:1", Some("add --http-token-file")),
            ("--http-listen 0.0.0.0:1 --http-token-file t", None),
        ] {
            let found = warnings(&Options::parse_from(["serve"].into_iter().chain(flags.split(' '))));
            assert_eq!(found.len(), usize::from(remedy.is_some()), "{flags}: {found:?}");
            assert!(found.iter().zip(remedy).all(|(warning, remedy)| warning.contains(remedy)), "{found:?}");
        }
    }
}
