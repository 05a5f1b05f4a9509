//! Keeps two running copies of one log from deleting each other's objects.
//!
//! A log that was restored from a backup, or whose directory was copied, has the id of the original and shares its older
//! objects. So each writer renews a small object, its *lease*, and deletes nothing while another's is there. A lease that
//! has run out is deleted. All times are by the store's own clock.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::context::Context;
use crate::log::tier::{Job, StoreError, Writer, names};
use crate::model::Problem;

const RENEWAL: Duration = Duration::from_secs(20);
/// The lease of an earlier primary of this very log runs out soon. Any other may be that of a broker that is only down.
const PREDECESSOR_MS: i64 = 60_000;
const STRANGER_MS: i64 = 7 * 86_400_000;

/// `predecessors` are the earlier writers of this copy of the log.
pub async fn run(cx: &Context, predecessors: BTreeSet<Writer>) {
    let began = cx.now().instant;
    loop {
        let others = cx.insist(Job::RenewLease, || renew(cx, &predecessors)).await;
        cx.is_alone.store(others.is_empty(), SeqCst);
        let has_waited = cx.now().instant - began > Duration::from_millis(2 * PREDECESSOR_MS as u64);
        match others.iter().find(|other| has_waited || !predecessors.contains(other)) {
            Some(other) => cx.log.tier.report(Job::Share, shared_with(other, cx.log.geometry.log_id)),
            None => cx.log.tier.clear(Job::Share),
        }
        cx.sleep(RENEWAL).await;
    }
}

/// Returns the other writers whose leases have not run out.
async fn renew(cx: &Context, predecessors: &BTreeSet<Writer>) -> Result<Vec<Writer>, StoreError> {
    // While the store cannot be asked, another copy may come.
    cx.is_alone.store(false, SeqCst);
    let directory = names::writers(cx.log.geometry.log_id);
    let own = format!("{directory}/{}", cx.writer);
    cx.store.put(&own, vec![format!("{}\n", cx.broker).into()]).await?;
    let listed = cx.store.list(&directory).await?;
    let leases = listed.iter().filter_map(|it| Some((Writer::parse(&it.name)?, it.modified_ms)));
    let (ours, others): (Vec<_>, Vec<_>) = leases.partition(|(writer, _)| *writer == cx.writer);
    let &[(_, now_ms)] = &ours[..] else { return Err(StoreError::NotFound(own)) };
    let mut running = Vec::new();
    for (writer, renewed_ms) in others {
        if now_ms - renewed_ms > if predecessors.contains(&writer) { PREDECESSOR_MS } else { STRANGER_MS } {
            cx.store.delete(&format!("{directory}/{writer}")).await?;
        } else {
            running.push(writer);
        }
    }
    Ok(running)
}

fn shared_with(other: &Writer, log_id: u64) -> Problem {
    Problem::new(
        "tier_shared",
        "another copy of this log has used the tier in the last seven days, so nothing there is deleted",
        format!(
            "if that copy is gone for good, delete the object {}/{other}, or wait",
            names::writers(log_id)
        ),
    )
}
