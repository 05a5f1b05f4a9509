//! Finds messages by offset id, unique key or key.

use std::net::SocketAddr;

use super::Stored;
use crate::client::raw::OrNone;
use crate::client::{Cluster, Result};
use crate::message::{Message, decode_offset_id};
use crate::wire::{request, response};

/// Where a broker stops: at this many messages, or for Kerolox beyond this many bytes.
pub const MESSAGES_MAX: usize = 64;
const BYTES_MAX: usize = 4 << 20;

/// The result of a search by key.
#[derive(Debug, Default)]
pub struct Found {
    pub messages: Vec<Stored>,
    /// A broker stopped at its limit, so there may be older ones.
    pub is_cut_short: bool,
}

/// Only brokers that the name server lists are asked, whatever address the id holds: a unique key can look the same.
pub async fn by_offset_id(cluster: &Cluster, id: &str, topic: Option<&str>) -> Result<Option<Stored>> {
    let Some((host, position)) = decode_offset_id(id) else { return Ok(None) };
    // Only a Kerolox cluster has a status. There an id stays good when another member becomes the primary.
    let groups = cluster.status().await.map(|status| status.groups).unwrap_or_default();
    for (broker, address) in cluster.primaries().await? {
        let members = groups.iter().filter(|group| group.broker == broker).flat_map(|group| &group.members);
        for known in members.map(|member| &member.address).chain([&address]) {
            if is_same_broker(known, host).await {
                return at_position(cluster, (&broker, &address), position, topic).await;
            }
        }
    }
    Ok(None)
}

/// A broker with a wildcard listener gives each client the address that it used, so loopback stands for any.
async fn is_same_broker(address: &str, host: SocketAddr) -> bool {
    let mut resolved = tokio::net::lookup_host(address).await.into_iter().flatten();
    resolved.any(|it| it.port() == host.port() && (it.ip() == host.ip() || it.ip().is_loopback()))
}

pub(super) async fn at_position(
    cluster: &Cluster,
    (broker, address): (&str, &str),
    position: u64,
    topic: Option<&str>,
) -> Result<Option<Stored>> {
    let response = cluster.call_ok(address, request::FIND_BY_POSITION, |command| {
        command.number("offset", position).text("topic", topic.unwrap_or_default()).finish();
    });
    let Some(response) = response.await.none_if(response::SYSTEM_ERROR)? else { return Ok(None) };
    // RocketMQ returns whatever bytes lie there.
    Ok(Message::decode(&mut &response.body[..]).map(|message| Stored::new(broker, &message)))
}

/// The messages of one topic that have `key` as their unique key or among their keys, oldest first.
pub async fn by_key(cluster: &Cluster, topic: &str, key: &str) -> Result<Found> {
    let mut found = Found::default();
    for broker in cluster.route(topic).await?.broker_datas {
        let Some(address) = broker.broker_addrs.values().next() else { continue };
        for (index, is_unique) in [("U", "true"), ("K", "false")] {
            let response = cluster.call_ok(address, request::FIND_BY_KEY, |command| {
                command
                    .text("topic", topic)
                    .text("key", key)
                    .number("maxNum", MESSAGES_MAX)
                    .number("beginTimestamp", 0)
                    .number("endTimestamp", i64::MAX)
                    .text("indexType", index)
                    .text("_UNIQUE_KEY_QUERY", is_unique)
                    .finish();
            });
            let Some(response) = response.await.none_if(response::QUERY_NOT_FOUND)? else { continue };
            let hits = Stored::decode_all(&broker.broker_name, &response.body)?;
            found.is_cut_short |= hits.len() >= MESSAGES_MAX || response.body.len() >= BYTES_MAX;
            // RocketMQ leaves it to us to drop those that only share the key's hash.
            found.messages.extend(hits.into_iter().filter(|hit| hit.topic == topic && hit.has_key(key)));
        }
    }
    found.messages.sort_by_key(|it| (it.place.store_ms, it.broker.clone(), it.place.physical_offset));
    found.messages.dedup_by_key(|it| (it.broker.clone(), it.place.physical_offset));
    Ok(found)
}
