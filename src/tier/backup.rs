//! Stores the newest checkpoint as a backup, once the log says that all the segments before it are in the tier.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::backup_file::{BackupName, Header};
use super::context::{BackedUp, Context, Failure};
use crate::log::tier::Job;
use crate::log::{Checkpoint, LogError, Position, QueueKey, files, record};
use crate::state::change::{PendingChange, QueueChange};

/// The pause after a backup is at least this, and at least so many times as long as the store took for it.
const PAUSE_MIN: Duration = Duration::from_secs(2);
const PAUSE_FACTOR: u32 = 10;

pub async fn run(cx: &Context) {
    // A backup must not be older than one by which an earlier primary has deleted objects.
    let earlier = cx.insist(Job::BackUp, || BackupName::list(&*cx.store, cx.log.geometry.log_id)).await;
    let extent = cx.extent().clone();
    let least_end =
        earlier.iter().filter(|it| it.leads_to(&extent)).map(|it| it.end).fold(extent.start, Ord::max);
    loop {
        let last = cx.backed_up.load().as_ref().map(|backed_up| backed_up.name);
        cx.wait_until(|| {
            let (end, start) = (cx.log.checkpointed.get(), cx.log.tier.extent().start);
            end >= least_end
                && end > Position(0)
                && last.is_none_or(|last| (last.end, last.start) < (end, start))
        })
        .await;
        let (backed_up, time) = cx.insist(Job::BackUp, || back_up(cx)).await;
        // One with another start tells the sweep which segments to remove.
        if let Some(last) = last.filter(|last| last.start == backed_up.name.start && *last != backed_up.name)
        {
            // If this fails, the sweep deletes it.
            let _ = cx.store.delete(&last.object(cx.log.geometry.log_id)).await;
        }
        cx.backed_up.store(Some(Arc::new(backed_up)));
        cx.sleep(PAUSE_MIN.max(PAUSE_FACTOR * time)).await;
    }
}

/// Also returns how long the store took.
async fn back_up(cx: &Context) -> Result<(BackedUp, Duration), Failure> {
    let (log, end) = (&*cx.log, cx.log.checkpointed.get());
    // The open file outlasts its name, which goes when two newer checkpoints have been written.
    let file = log.disk.open(&files::checkpoint(end)).map_err(LogError::from)?;
    let extent = cx.wait_for(|| cx.logged_extent().filter(|extent| extent.end >= end)).await.up_to(end);
    let bytes = files::read_whole(&*log.disk, &file).map_err(LogError::from)?;
    let checkpoint =
        Checkpoint::decode(bytes.clone(), &log.geometry, end).inspect_err(|_| log.check_files())?;

    let name = BackupName::new(&extent, cx.writer);
    let (backed_up, newest_store_ms) = summarize(name, &checkpoint);
    let began = cx.now();
    let header = Header {
        geometry: log.geometry,
        extent,
        broker: cx.broker.clone(),
        written_ms: began.wall_ms,
        newest_store_ms,
    };
    cx.store.put(&name.object(log.geometry.log_id), vec![header.encode(), bytes]).await?;
    log.tier.figures.backed_up_ms.store(began.wall_ms, Relaxed);
    Ok((backed_up, cx.now().instant - began.instant))
}

/// What the sweep needs of a checkpoint, and when its newest message was stored.
fn summarize(name: BackupName, checkpoint: &Checkpoint) -> (BackedUp, i64) {
    let (mut min_offsets, mut first_pending, mut newest_store_ms) = (FxHashMap::default(), name.end, 0);
    for record in record::iter(&checkpoint.records, Position(0)) {
        if let Ok(Some(QueueChange::Summary(summary))) = QueueChange::decode(&record) {
            min_offsets.insert(QueueKey { topic: record.topic, queue: summary.queue }, summary.min_offset);
            newest_store_ms = newest_store_ms.max(summary.last_store_ms);
        } else if let Ok(Some(PendingChange::Timers(list) | PendingChange::Halves(list))) =
            PendingChange::decode(&record)
        {
            let mut id = 0;
            for listed in list {
                id += listed.id_step;
                first_pending = first_pending.min(Position(id + listed.moved_bytes));
            }
        }
    }
    (BackedUp { name, min_offsets, first_pending }, newest_store_ms)
}
