//! The parts of a server that all its roles share.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::config::Config;
use super::config::options::{Io, TlsMode};
use super::config::security::SecurityConfig;
use super::listen::acceptor::Acceptor;
use super::listen::router::ClientRouter;
use super::watchdog::Watchdog;
use crate::cluster::report::Extension;
use crate::cluster::values::Values;
use crate::cluster::{Controller, Report, Routes};
use crate::grpc::{self, Gateway};
use crate::log::{files, random_id};
use crate::runtime::Disk;
use crate::runtime::io_path::{self, IoPath};
use crate::runtime::os_disk::OsDisk;
use crate::runtime::watched_disk::WatchedDisk;

/// What lasts as long as the process, through every role that it has. The roles and the HTTP port read it.
pub struct Node {
    pub config: Config,
    pub security: SecurityConfig,
    pub disk: Arc<dyn Disk>,
    pub watchdog: Watchdog,
    pub routes: Arc<Routes>,
    pub router: Arc<ClientRouter>,
    /// The name server's keys and values.
    pub values: Arc<Values>,
    /// `None` on a standalone broker.
    pub controller: Option<Arc<Controller>>,
}

impl Node {
    /// Loads the security files, locks the data directory and starts Raft. It does not open the log.
    pub async fn open(mut config: Config, watchdog: Watchdog) -> Result<Arc<Node>> {
        let security = SecurityConfig::load(&config)?;
        config.settings.accounts.clone_from(&security.accounts);
        let Config { options, local, cluster, .. } = &config;
        let io_path = choose_io_path(options.io)?;
        let disk = watchdog.disk.during(|| OsDisk::open(&options.data_dir, io_path))?;
        if security.accounts.is_some()
            && let Err(cause) = watchdog.disk.during(|| close_to_others(&options.data_dir))
        {
            tracing::warn!(%cause, "other users can read the data directory, which holds the secrets of the accounts in the log");
        }
        if !disk.is_direct() {
            tracing::warn!(
                "this file system refuses O_DIRECT in blocks of 4 KiB: writes are buffered, with the same syncs"
            );
        }
        let disk = Arc::new(WatchedDisk::new(disk, watchdog.disk.clone()));
        if cluster.is_none() && disk.list()?.iter().any(|name| name == files::RAFT) {
            bail!(
                "{} belongs to a cluster: add --peers and --peer-listen. To leave the cluster for good, delete the file `{}` in it",
                options.data_dir.display(),
                files::RAFT
            );
        }
        let routes = Arc::new(Routes::new(local.clone(), config.routes_max));
        let acceptor = Acceptor::new(
            security.certificates.clone(),
            options.tls_mode() == TlsMode::Enforcing,
            security.accounts.clone(),
        );
        let gateway =
            options.serves_grpc().then(|| Gateway::start(grpc_settings(&config, &security, &routes)));
        let gateway = gateway.transpose().context("cannot start the threads for gRPC")?;
        let router = ClientRouter::new(&local.address, acceptor, gateway);
        let values = Arc::new(Values::open(disk.clone())?);
        let mut controller = None;
        if let (Some(cluster), Some(peering)) = (cluster, security.peering.clone()) {
            let report = Report {
                address: cluster.address.clone(),
                incarnation: random_id(),
                group: (!options.witness).then(|| local.name.clone()),
                client_address: local.address.clone(),
                name_server: cluster.name_server.clone(),
                extension: Some(Extension {
                    relay_address: cluster.relay_address.clone(),
                    ..Extension::default()
                }),
                ..Report::default()
            };
            let peers = cluster.peers.clone();
            controller = Some(Controller::start(peering, peers, report, disk.clone(), values.clone()).await?);
        }
        Ok(Arc::new(Node { config, security, disk, watchdog, routes, router, values, controller }))
    }
}

fn grpc_settings(config: &Config, security: &SecurityConfig, routes: &Arc<Routes>) -> grpc::Settings {
    let Config { settings, options, .. } = config;
    grpc::Settings {
        threads: if options.witness { 1 } else { settings.shards },
        memory_bytes: settings.log.memory_bytes,
        message_bytes_max: settings.message_bytes_max,
        accounts: security.accounts.clone(),
        certificates: security.certificates.clone(),
        needs_tls: options.tls_mode() == TlsMode::Enforcing,
        routes: routes.clone(),
        is_witness: options.witness,
    }
}

/// Decides how the disk is reached, and logs the choice with its reason.
fn choose_io_path(wanted: Io) -> Result<IoPath> {
    if wanted == Io::Threads {
        tracing::info!("disk IO goes through threads, as --io asks");
        return Ok(IoPath::Threads);
    }
    match io_path::check_uring() {
        Ok(()) => {
            tracing::info!("disk IO goes through io_uring, which is available");
            Ok(IoPath::Uring)
        }
        Err(cause) if wanted == Io::Uring => bail!("{cause}: leave out --io uring, or {}", cause.remedy()),
        Err(cause) => {
            tracing::info!(
                "disk IO goes through threads, because {cause}. To use io_uring, {}",
                cause.remedy()
            );
            Ok(IoPath::Threads)
        }
    }
}

/// Leaves the directory to its owner and its group.
fn close_to_others(directory: &Path) -> io::Result<()> {
    match fs::metadata(directory)?.permissions().mode() {
        mode if mode & 0o007 == 0 => Ok(()),
        mode => fs::set_permissions(directory, Permissions::from_mode(mode & !0o007)),
    }
}
