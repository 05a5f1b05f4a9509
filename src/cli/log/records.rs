//! Names every kind of record, and decodes its payload into a form that can be printed.

use serde_json::{Value, json};

use crate::log::{ApplyError, Record, record};
use crate::message::Message;
use crate::state::change::{CatalogChange, PendingChange, QueueChange};

/// The number and the name of each kind of record. Scripts depend on the names.
pub const KINDS: &[(u8, &str)] = &[
    (1, "message"),
    (2, "epoch"),
    (3, "format-level"),
    (4, "log-start"),
    (5, "topic"),
    (6, "topic-deleting"),
    (7, "topic-deleted"),
    (8, "group"),
    (9, "subscription"),
    (10, "lock"),
    (11, "group-rules"),
    (12, "group-deleted"),
    (13, "topic-labels"),
    (14, "void"),
    (15, "origin"),
    (16, "mixed-filters"),
    (17, "presence"),
    (18, "namespace"),
    (19, "consume-mode"),
    (20, "retry-policy"),
    (21, "account"),
    (22, "topic-creator"),
    (23, "broker-settings"),
    (24, "migration"),
    (25, "topic-retention"),
    (26, "tier"),
    (32, "release"),
    (33, "timer"),
    (34, "half"),
    (35, "dropped"),
    (36, "checked"),
    (37, "timers"),
    (38, "halves"),
    (39, "clock"),
    (40, "charge"),
    (64, "offset"),
    (65, "floor"),
    (66, "seal"),
    (67, "summary"),
    (68, "close"),
    (69, "switch"),
    (70, "offset-deleted"),
    (71, "lost"),
    (72, "reset"),
    (73, "leases"),
    (74, "begin"),
    (75, "imported"),
    (76, "local-offset"),
];

/// What a record holds: a message, or the fields of a change as JSON.
pub enum Payload<'a> {
    Message(Message<'a>),
    Fields(Value),
}

pub fn kind_name(kind: u8) -> &'static str {
    KINDS.iter().find(|(number, _)| *number == kind).map_or("unknown", |(_, name)| name)
}

pub fn decode<'a>(record: &Record<'a>) -> Result<Payload<'a>, ApplyError> {
    let unknown = || ApplyError::Unknown(format!("record kind {}, version {}", record.kind, record.version));
    if record.version != record::VERSION {
        Err(unknown())
    } else if record.is_queued() || record.is_pending() {
        let message = record.message().ok_or_else(|| ApplyError::Invalid("a message is malformed".into()))?;
        Ok(Payload::Message(message))
    } else if let Some(change) = PendingChange::decode(record)? {
        Ok(Payload::Fields(pending(change)))
    } else if let Some(change) = QueueChange::decode(record)? {
        Ok(Payload::Fields(json!(change)))
    } else {
        Ok(Payload::Fields(catalog(CatalogChange::decode(record)?.ok_or_else(unknown)?)))
    }
}

/// A payload is printed as it is, unless its fields have no names or need other ones.
fn catalog(change: CatalogChange) -> Value {
    match change {
        CatalogChange::FormatLevel(level) => json!({ "level": level }),
        CatalogChange::LogStart(start) => json!({ "start": start }),
        CatalogChange::TopicDeleting(()) | CatalogChange::TopicDeleted(()) | CatalogChange::Void(()) => {
            json!({})
        }
        CatalogChange::Group(it) => {
            json!({ "group": it.name, "is_broadcast": it.is_broadcast, "start": it.start, "takes_locks": it.takes_locks })
        }
        CatalogChange::GroupDeleted(group) => json!({ "group": group }),
        CatalogChange::TopicCreator(account) => json!({ "account": account }),
        CatalogChange::TopicRetention(ms) => json!({ "retention_ms": ms }),
        CatalogChange::Tier(change) => json!({ "extent": change }),
        CatalogChange::Migration(migration) => json!(migration),
        change => json!(change),
    }
}

fn pending(change: PendingChange) -> Value {
    match change {
        PendingChange::Dropped(id) => json!({ "id": id }),
        PendingChange::Timers(list) | PendingChange::Halves(list) => {
            // Each entry holds its difference from the one before.
            let mut id = 0u64;
            let mut due_ms = 0i64;
            let items = list.iter().map(|it| {
                id = id.wrapping_add(it.id_step);
                due_ms = due_ms.wrapping_add(it.due_step_ms);
                json!({ "id": id, "due_ms": due_ms, "position": id.saturating_add(it.moved_bytes), "checks": it.checks })
            });
            json!({ "pending": Value::from_iter(items) })
        }
        change => json!(change),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::{Position, TopicId};

    #[test]
    fn exactly_the_kinds_that_the_broker_knows_have_names() {
        for kind in 0..=u8::MAX {
            let mut bytes = Vec::new();
            record::build(&mut bytes, kind, TopicId::NONE, |_| {});
            let is_known =
                !matches!(decode(&Record::decode(&bytes, Position(0)).unwrap()), Err(ApplyError::Unknown(_)));
            assert_eq!(is_known, kind_name(kind) != "unknown", "kind {kind}");
        }
    }
}
