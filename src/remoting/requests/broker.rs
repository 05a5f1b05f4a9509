//! Requests about the broker as a whole: its live settings, its replication, and its part in a migration.

use serde_json::{Value, json};

use super::queue_name;
use crate::engine::Dispatcher;
use crate::engine::api::{CoordinatorRequest, ImportRequest, Request};
use crate::model::broker::BrokerReport;
use crate::model::cluster_status::Role;
use crate::model::{ErrorKind, PRIMARY_ID, QueueOffset, Result};
use crate::wire::admin::MIGRATION_PHASE;
use crate::wire::{Fields, broker_config, json_body, request};

pub fn edit(body: &[u8]) -> Result<CoordinatorRequest> {
    broker_config::decode_edit(&String::from_utf8_lossy(body)).map(CoordinatorRequest::EditBroker)
}

pub fn migrate(body: &[u8]) -> Result<CoordinatorRequest> {
    json_body("step of a migration", body).map(CoordinatorRequest::Migrate)
}

/// The copier marks each change with the phase that it has last seen. So one that was held up over a cut-over cannot put
/// RocketMQ's old offsets or settings in place of newer ones.
pub fn check_phase(fields: &Fields, dispatcher: &Dispatcher) -> Result<()> {
    let Some(expected) = fields.field(MIGRATION_PHASE).value else { return Ok(()) };
    if dispatcher.catalog.migration_phase().is_some_and(|phase| phase.name() == expected) {
        return Ok(());
    }
    Err(ErrorKind::NotStored.because("the migration has moved to another phase"))
}

pub fn import<'a>(fields: &'a Fields, messages: &'a [u8]) -> Result<Request<'a>> {
    let from = fields.field("from").value.map(|_| fields.field("from").number()).transpose()?;
    Ok(Request::Import(ImportRequest {
        queue: queue_name(fields)?,
        source: fields.field("source").text()?,
        from: from.map(QueueOffset),
        messages,
        keeps_places: fields.field("keepsPlaces").flag_or(false)?,
    }))
}

/// The body of the response.
pub fn describe(code: i32, dispatcher: &Dispatcher) -> Vec<u8> {
    let body = match code {
        request::REPLICATION_STATUS => replication_status(dispatcher),
        request::EPOCHS => epochs(dispatcher),
        _ => json!(report(dispatcher)),
    };
    body.to_string().into()
}

fn report(Dispatcher { shared, catalog, .. }: &Dispatcher) -> BrokerReport {
    let retention = shared.log.retention();
    BrokerReport {
        cluster: shared.routes.local().cluster.clone(),
        address: shared.routes.local().address.clone(),
        outside_name_servers: shared.announcer.outside_count(),
        settings: catalog.settings(),
        retention_ms: retention.age.as_millis().try_into().unwrap_or(u64::MAX),
        retention_bytes: retention.bytes,
        message_bytes_max: shared.settings.message_bytes_max,
        configured_retention_ms: shared.settings.log.retention.as_millis().try_into().unwrap_or(u64::MAX),
        tier_problems: shared.log.tier.problems(shared.log.start.get()),
        has_accounts: shared.settings.accounts.is_some(),
        awaits_cut_over: shared.awaits_cut_over(catalog),
        migration: catalog.migration().cloned(),
    }
}

/// Only a primary answers requests, so the part that describes a replica's link is left out.
fn replication_status(Dispatcher { shared, .. }: &Dispatcher) -> Value {
    let (members, end) = (shared.members.load(), shared.log.durable.get().0);
    let replicas = || members.iter().filter(|member| member.role == Role::Replica && member.alive);
    let links = replicas().map(|replica| {
        let synced = end.saturating_sub(replica.lag_bytes);
        json!({
            "addr": replica.address,
            "slaveAckOffset": synced,
            "transferFromWhere": synced,
            "diff": replica.lag_bytes,
            "inSync": replica.in_sync,
        })
    });
    json!({
        "master": true,
        "masterCommitLogMaxOffset": end,
        "inSyncSlaveNums": replicas().filter(|replica| replica.in_sync).count(),
        "haConnectionInfo": Value::from_iter(links),
    })
}

fn epochs(Dispatcher { shared, catalog, .. }: &Dispatcher) -> Value {
    let (local, epochs, end) = (shared.routes.local(), catalog.epochs(), shared.log.committed.get());
    let ends = epochs.iter().skip(1).map(|next| next.start).chain([end]);
    let list = epochs
        .iter()
        .zip(ends)
        .map(|(it, end)| json!({ "epoch": it.number, "startOffset": it.start, "endOffset": end }));
    json!({
        "clusterName": local.cluster,
        "brokerName": local.name,
        "brokerId": PRIMARY_ID,
        "epochList": Value::from_iter(list),
        "maxOffset": end,
    })
}
