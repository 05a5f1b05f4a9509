//! The parts of a server that all its roles share.

use std::path::PathBuf;
use std::sync::Arc;

use super::config::security::SecurityConfig;
use super::listen::router::ClientRouter;
use crate::cluster::routes::Routes;
use crate::engine::Settings;
use crate::runtime::disk::Disk;

/// What lasts as long as the process, through every role that it has.
pub struct Node {
    pub disk: Arc<dyn Disk>,
    pub data_dir: PathBuf,
    pub settings: Settings,
    pub routes: Arc<Routes>,
    /// The outside ones.
    pub name_servers: Vec<String>,
    pub router: Arc<ClientRouter>,
    pub security: SecurityConfig,
}
