//! What a name server knows: which brokers there are, and which queues each has of a topic.
//!
//! Clients get these types as JSON. The Go client splits a route by hand, so the JSON holds no white space, and
//! `brokerAddrs` comes first and is never left out.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::queue::Queues;

/// The broker id of a group's primary, which RocketMQ calls its master.
pub const PRIMARY_ID: u64 = 0;

/// The brokers that have a topic, and their queues. A name server returns one for each lookup.
#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub broker_datas: Vec<BrokerData>,
    #[serde(default)]
    pub filter_server_table: BTreeMap<String, Vec<String>>,
    pub queue_datas: Vec<QueueData>,
}

/// One broker group: its name, its cluster, and the address of each member by broker id.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct BrokerData {
    pub broker_addrs: BTreeMap<u64, String>,
    pub broker_name: String,
    pub cluster: String,
}

impl BrokerData {
    /// The primary's address, if the group has a primary now.
    pub fn primary(&self) -> Option<&String> {
        self.broker_addrs.get(&PRIMARY_ID)
    }
}

/// One broker's queues in a [`Route`].
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct QueueData {
    pub broker_name: String,
    #[serde(flatten)]
    pub queues: Queues,
}

/// Every broker that a name server knows, by name, and the names of the brokers in each cluster.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInfo {
    pub broker_addr_table: BTreeMap<String, BrokerData>,
    pub cluster_addr_table: BTreeMap<String, BTreeSet<String>>,
}

/// Which log a Kerolox primary serves, and in which epoch. A primary registers with it, so that a name server can tell
/// its successor from a former primary, and from another broker of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogEpoch {
    pub log_id: u64,
    pub epoch: u64,
}
