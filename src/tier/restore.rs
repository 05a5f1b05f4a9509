//! Makes a data directory from a backup. It holds only the state: the messages stay in the tier, and are served from there.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::backup_file::{self, BackupName, Header};
use crate::log::tier::{Extent, Store, StoreError, Writer, names};
use crate::log::{Checkpoint, Position, Seed, TopicId, files, record};
use crate::runtime::Disk;
use crate::state::change::{CatalogChange, FORMAT_LEVEL, QueueBound, QueueChange};

/// The newest backup of one log, or of one copy of it.
#[derive(Debug)]
pub struct Candidate {
    /// The name of its object.
    pub name: String,
    pub header: Header,
}

/// There is more than one if several logs share the tier, or if a log was restored while the original went on.
pub async fn find_backups(store: &dyn Store) -> Result<Vec<Candidate>, StoreError> {
    let mut found = Vec::new();
    for directory in store.list("").await? {
        let Ok(log_id) = u64::from_str_radix(&directory.name, 16) else { continue };
        let mut newest: Vec<Candidate> = Vec::new();
        for backup in BackupName::list(store, log_id).await?.into_iter().rev() {
            let name = backup.object(log_id);
            let header = match Header::read(store, &name).await {
                // A running broker has just replaced it.
                Err(StoreError::NotFound(_)) if !newest.is_empty() => continue,
                header => header?,
            };
            let replaces = |later: &Extent| {
                later.restored_epoch == header.extent.restored_epoch && backup.leads_to(later)
            };
            if !newest.iter().any(|later| replaces(&later.header.extent)) {
                newest.push(Candidate { name, header });
            }
        }
        found.extend(newest);
    }
    found.sort_by_key(|candidate| candidate.header.written_ms);
    Ok(found)
}

/// Returns false, and writes no file, if a running broker has replaced the backup meanwhile. If it is cut short, the
/// directory holds no log.
pub async fn restore(store: &dyn Store, backup: &str, disk: Arc<dyn Disk>) -> Result<bool> {
    ensure!(!files::Listing::read(&*disk)?.has_log(), "it holds a log already: name an empty directory");
    let (header, checkpoint) = match backup_file::read(store, backup).await {
        Err(StoreError::NotFound(_)) => return Ok(false),
        read => read?,
    };
    let epoch = header.extent.writers().map(|writer| writer.epoch).fold(checkpoint.epoch, u64::max);
    // From here on the original deletes nothing. Until now it has gone by its newest backup, so that must be this one.
    let lease = names::lease(header.geometry.log_id, Writer::restored_after(epoch));
    store.put(&lease, vec!["a restored copy\n".into()]).await?;
    if !find_backups(store).await?.iter().any(|candidate| candidate.name == backup) {
        return Ok(false);
    }
    let mut seed = Seed::begin(disk, header.geometry, checkpoint.position)?;
    seed.checkpoint =
        without_local_log(checkpoint, header.extent.clone(), epoch).encode(&header.geometry).into();
    seed.finish()?;
    Ok(true)
}

/// Adds the records which say that everything before the checkpoint is only in the tier.
fn without_local_log(checkpoint: Checkpoint, mut extent: Extent, epoch: u64) -> Checkpoint {
    extent.restored_epoch = epoch;
    let mut records = checkpoint.records.to_vec();
    for record in record::iter(&checkpoint.records, Position(0)) {
        if let Ok(Some(QueueChange::Summary(summary))) = QueueChange::decode(&record) {
            let bound = QueueBound { queue: summary.queue, offset: summary.max_offset };
            QueueChange::LocalOffset(bound).encode(record.topic, &mut records);
        }
    }
    let opening = [
        CatalogChange::FormatLevel(FORMAT_LEVEL),
        CatalogChange::LogStart(checkpoint.position),
        CatalogChange::Tier(None),
    ];
    for change in opening.into_iter().chain(extent.changes().map(|change| CatalogChange::Tier(Some(change))))
    {
        change.encode(TopicId::NONE, &mut records);
    }
    Checkpoint { epoch, records: records.into(), ..checkpoint }
}
