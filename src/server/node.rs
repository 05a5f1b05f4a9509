//! The parts of a server that all its roles share.

use std::sync::Arc;

use anyhow::bail;

use super::config::Config;
use super::config::options::{Options, TlsMode};
use super::config::security::SecurityConfig;
use super::listen::acceptor::Acceptor;
use super::listen::router::ClientRouter;
use crate::cluster::routes::Routes;
use crate::log::files;
use crate::runtime::disk::Disk;
use crate::runtime::uring::UringDisk;

/// What lasts as long as the process, through every role that it has. The roles and the HTTP port read it.
pub struct Node {
    pub config: Config,
    pub security: SecurityConfig,
    pub disk: Arc<dyn Disk>,
    pub routes: Arc<Routes>,
    pub router: Arc<ClientRouter>,
}

impl Node {
    /// Loads the security files and locks the data directory. It does not open the log.
    pub fn open(options: &Options, mut config: Config) -> anyhow::Result<Arc<Node>> {
        let security = SecurityConfig::load(options, &config)?;
        config.settings.accounts.clone_from(&security.accounts);
        let disk = UringDisk::open(&config.data_dir)?;
        if !disk.is_direct() {
            tracing::warn!(
                "this file system refuses O_DIRECT in blocks of 4 KiB: writes are buffered, with the same syncs"
            );
        }
        if config.cluster.is_none() && disk.list()?.iter().any(|name| name == files::RAFT) {
            bail!(
                "{} belongs to a cluster: add --peers and --peer-listen. To leave the cluster for good, delete the file `{}` in it",
                config.data_dir.display(),
                files::RAFT
            );
        }
        let routes = Arc::new(Routes::new(config.local.clone(), config.routes_max));
        let acceptor = Acceptor::new(security.certificates.clone(), options.tls_mode() == TlsMode::Enforcing);
        let router = ClientRouter::new(&config.local.address, acceptor);
        Ok(Arc::new(Node { config, security, disk: Arc::new(disk), routes, router }))
    }
}
