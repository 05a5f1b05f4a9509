//! Keeps two running copies of one log from deleting each other's objects.
//!
//! A log that was restored from a backup, or whose directory was copied, has the id of the original and shares its older
//! objects. So each writer renews a small object, its *lease*, and deletes nothing while another's is there. A lease that
//! has run out is deleted. All times are by the store's own clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::backup_file::BackupName;
use super::context::Context;
use crate::log::Epoch;
use crate::log::tier::{Extent, Job, StoreError, Writer, names};
use crate::model::Problem;

const RENEWAL: Duration = Duration::from_secs(20);
/// The lease of an earlier primary of this very log runs out soon. Any other may be that of a broker that is only down.
const PREDECESSOR_MS: i64 = 60_000;
const STRANGER_MS: i64 = 7 * 86_400_000;

/// Tells this log's earlier writers from those of other copies.
pub struct Lineage {
    /// The tier as the log had it when it was opened.
    extent: Arc<Extent>,
    epochs: Vec<Epoch>,
}

impl Lineage {
    pub fn new(epochs: &[Epoch], extent: Arc<Extent>) -> Lineage {
        Lineage { extent, epochs: epochs.to_vec() }
    }

    /// Whether this log came from that writer. Of the epochs that have left the disk, only the numbers are known.
    fn descends_from(&self, writer: Writer) -> bool {
        let restored_epoch = self.extent.restored_epoch;
        if writer == Writer::restored_after(writer.epoch) {
            return writer.epoch == restored_epoch;
        }
        let has_left_disk = self.epochs.first().is_some_and(|oldest| writer.epoch < oldest.number);
        writer.epoch > restored_epoch
            && (has_left_disk || self.epochs.iter().any(|epoch| Writer::of(epoch) == writer))
    }

    /// A primary backs up only what its successors have. So an earlier writer that has backed up anything else has gone
    /// its own way, as the original does when its directory is copied.
    fn is_predecessor(&self, writer: Writer, backups: &[BackupName]) -> bool {
        self.descends_from(writer)
            && backups.iter().all(|it| it.writer != writer || it.leads_to(&self.extent))
    }
}

pub async fn run(cx: &Context, lineage: Lineage) {
    let began = cx.now().instant;
    loop {
        let others = cx.insist(Job::RenewLease, || renew(cx, &lineage)).await;
        cx.is_alone.store(others.is_empty(), SeqCst);
        let has_waited = cx.now().instant - began > Duration::from_millis(2 * PREDECESSOR_MS as u64);
        match others.iter().find(|&&other| has_waited || !lineage.descends_from(other)) {
            Some(&other) => cx.log.tier.report(Job::Share, shared_with(other, cx.log.geometry.log_id)),
            None => cx.log.tier.clear(Job::Share),
        }
        cx.sleep(RENEWAL).await;
    }
}

/// Returns the other writers whose leases have not run out.
async fn renew(cx: &Context, lineage: &Lineage) -> Result<Vec<Writer>, StoreError> {
    // While the store cannot be asked, another copy may come.
    cx.is_alone.store(false, SeqCst);
    let log_id = cx.log.geometry.log_id;
    let own = names::lease(log_id, cx.writer);
    cx.store.put(&own, vec![format!("{}\n", cx.broker).into()]).await?;
    let listed = cx.store.list(&names::writers(log_id)).await?;
    let leases = listed.iter().filter_map(|it| Some((Writer::parse(&it.name)?, it.modified_ms)));
    let (ours, others): (Vec<_>, Vec<_>) = leases.partition(|(writer, _)| *writer == cx.writer);
    let &[(_, now_ms)] = &ours[..] else { return Err(StoreError::NotFound(own)) };
    if others.is_empty() {
        return Ok(Vec::new());
    }
    let (backups, mut running) = (BackupName::list(&*cx.store, log_id).await?, Vec::new());
    for (writer, renewed_ms) in others {
        let term_ms = if lineage.is_predecessor(writer, &backups) { PREDECESSOR_MS } else { STRANGER_MS };
        if now_ms - renewed_ms > term_ms {
            cx.store.delete(&names::lease(log_id, writer)).await?;
        } else {
            running.push(writer);
        }
    }
    Ok(running)
}

fn shared_with(other: Writer, log_id: u64) -> Problem {
    Problem::new(
        "tier_shared",
        "another copy of this log has used the tier in the last seven days, so nothing there is deleted",
        format!("if that copy is gone for good, delete the object {}, or wait", names::lease(log_id, other)),
    )
}
