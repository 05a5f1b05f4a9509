//! What the operator has asked for: the options, fitted to this machine, and the files that hold secrets.

pub mod cluster;
pub mod options;
pub mod peer_checks;
pub mod reload;
mod rocketmq_files;
pub mod security;
pub mod token;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::{GIB, MIB};

use self::cluster::ClusterConfig;
use self::options::{Durability, Options, TlsMode};
use crate::cluster::LocalBroker;
use crate::flush::Stage;
use crate::log::RetentionLimits;
use crate::log::tier::TierSettings;
use crate::runtime::{Boot, host};
use crate::tier::Bucket;
use crate::{engine, log};

const MEMORY_BYTES_MIN: u64 = 128 * MIB;
const SHARD_BYTES_MIN: u64 = 32 * MIB;
/// What an idle connection may cost, with room for the small requests that always pass.
const CONNECTION_BYTES: usize = 16 << 10;
/// The same with a TLS session, and a record that has arrived in part.
const TLS_CONNECTION_BYTES: usize = 48 << 10;
const ROUTE_BYTES: usize = 2 << 10;
/// Each early end of a segment takes a whole one on the disk. With these, a quiet log takes twelve.
const LOCAL_RETENTION_DEFAULT: Duration = Duration::from_secs(2 * 3600);
const TIER_INTERVAL_DEFAULT: Duration = Duration::from_secs(600);

/// The options, and what follows from them on this machine. It is made once, after the ports are bound.
pub struct Config {
    pub options: Options,
    pub settings: engine::Settings,
    pub local: LocalBroker,
    /// The outside name servers.
    pub name_servers: Vec<String>,
    /// `None` for a standalone broker.
    pub cluster: Option<ClusterConfig>,
    /// On the broker's port and the name server's together.
    pub connections_max: usize,
    pub routes_max: usize,
}

impl Config {
    /// `broker` is the broker's bound address, and `names` the name server's.
    pub async fn new(options: Options, broker: SocketAddr, names: Option<SocketAddr>) -> Result<Config> {
        let cgroup = host::cgroup_memory_bytes();
        let memory = options.memory.unwrap_or(cgroup.map_or(GIB, |limit| GIB.min(limit / 4 * 3)));
        if memory < MEMORY_BYTES_MIN {
            bail!(
                "a memory budget of {}MiB is too low: raise --memory, or the cgroup's limit, to allow 128MiB",
                memory / MIB
            );
        }
        if cgroup.is_some_and(|limit| memory > limit) {
            tracing::warn!(
                "--memory is above the cgroup's limit, so the kernel may kill the broker under load"
            );
        }
        let shards_max = (memory / SHARD_BYTES_MIN) as usize;
        let shards = options.shards.unwrap_or((host::cores() - 1).clamp(1, shards_max));
        if shards > shards_max {
            bail!("{shards} shards need --memory {}MiB or more", shards as u64 * SHARD_BYTES_MIN / MIB);
        }

        let name_servers = options.namesrv.clone().unwrap_or_default().0;
        if options.advertise.is_none() && broker.ip().is_unspecified() && !name_servers.is_empty() {
            bail!("an outside name server cannot hand out the address {broker}: add --advertise HOST:PORT");
        }
        if options.namesrv_listen.0.is_none() && name_servers.is_empty() && options.peers.is_none() {
            tracing::warn!("with --namesrv-listen off and no --namesrv, clients cannot find this broker");
        }
        let store_host = store_host(&options, broker).await;
        let cluster = ClusterConfig::new(&options, broker, store_host, names).await?;
        if let Some(ClusterConfig { address, .. }) = cluster.as_ref().filter(|it| !it.is_among_peers()) {
            tracing::info!(
                address,
                "this node does not find itself among --peers: if it is one of them, add --peer-advertise"
            );
        }

        // Rings, eventfds and open segments and indexes, and some for the rest of the process.
        let mut own_descriptors = 128 + 80 * shards as u64;
        if options.tier_url.is_some() {
            // Each request to the tier takes a connection or a file.
            own_descriptors += 64 + 64 * shards as u64;
        }
        let descriptors = host::raise_descriptor_limit();
        if descriptors < own_descriptors + 16 {
            bail!(
                "a limit of {descriptors} open files is too low: raise it with `ulimit -n 65536` or LimitNOFILE"
            );
        }
        // A relayed connection takes two descriptors.
        let sockets_max =
            (descriptors - own_descriptors) as usize / if options.peers.is_some() { 2 } else { 1 };
        let memory_bytes = memory as usize;
        let connection_bytes =
            if options.tls_mode() == TlsMode::Off { CONNECTION_BYTES } else { TLS_CONNECTION_BYTES };
        let log = log::Settings {
            segment_bytes: options.segment_size,
            memory_bytes,
            retention: options.retention,
            retention_bytes: options.retention_size,
        };
        let acknowledge_at =
            if options.durability == Durability::Sync { Stage::Copied } else { Stage::Written };
        Ok(Config {
            settings: engine::Settings {
                log,
                tier: tier_settings(&options)?,
                shards,
                acknowledge_at,
                auto_create_topics: options.auto_create_topics,
                young_queue_age: options.young_queue_age,
                resize_grace: options.resize_grace,
                check_interval: options.transaction_check_interval,
                delay_levels: options.delay_levels.clone(),
                message_bytes_max: options.max_message_size,
                boot: Boot::read(),
                store_host: Some(store_host),
                awaits_cut_over: options.await_cut_over,
                accounts: None,
            },
            local: LocalBroker {
                cluster: options.cluster_name.clone(),
                name: options.broker_name.clone(),
                address: options.advertise.clone().unwrap_or(broker.to_string()),
            },
            name_servers,
            cluster,
            connections_max: (memory_bytes / connection_bytes).min(sockets_max),
            routes_max: memory_bytes / ROUTE_BYTES,
            options,
        })
    }
}

fn tier_settings(options: &Options) -> Result<Option<TierSettings>> {
    let Some(url) = &options.tier_url else {
        if options.local_retention.is_some()
            || options.local_retention_size.is_some()
            || options.tier_interval.is_some()
        {
            bail!(
                "--local-retention, --local-retention-size and --tier-interval need --tier-url; without a tier, use --retention and --retention-size"
            );
        }
        return Ok(None);
    };
    if options.witness {
        return Ok(None);
    }
    let local = RetentionLimits {
        age: options.local_retention.unwrap_or(LOCAL_RETENTION_DEFAULT),
        bytes: options.local_retention_size,
    };
    let interval = options.tier_interval.unwrap_or(TIER_INTERVAL_DEFAULT);
    Ok(Some(TierSettings { store: Arc::new(Bucket::open(url)?), local, interval }))
}

/// The IP address in message ids and in the messages that are served. Routes carry `--advertise` as it was typed, so a
/// name there need not resolve here: `broker`, the bound address, stands in for it.
async fn store_host(options: &Options, broker: SocketAddr) -> SocketAddr {
    let Some(address) = &options.advertise else { return broker };
    cluster::look_up(address).await.first().copied().unwrap_or_else(|| {
        tracing::warn!(address, "--advertise does not resolve yet, and clients cannot connect until it does");
        broker
    })
}
