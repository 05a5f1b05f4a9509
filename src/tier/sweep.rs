//! Deletes from the tier: the packs that have expired, what failed uploads have left, and old manifests and backups.
//!
//! Its memory does not grow with the tier. A *scan* visits every segment once, and then follows the uploads. For each class
//! of packs it leaves a *cursor* at the first that it could not delete. After each backup, the cursors move on for as long
//! as their packs have expired. Only a change of retention or a deleted topic can leave something behind a cursor, so the
//! scan begins anew now and then.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::backup_file::BackupName;
use super::context::{BackedUp, Context};
use super::repack::PENDING_CLASS;
use crate::log::tier::manifest::Manifest;
use crate::log::tier::names::{self, SegmentNames};
use crate::log::tier::{Extent, Job, StoreError};
use crate::log::{Position, Segment};

/// The scan begins anew after this long, or after a second for each segment if that is longer.
const RESCAN_AFTER_MIN: Duration = Duration::from_secs(3600);
/// The most segments that the scan or a cursor visits in one round, so that the others are not kept waiting.
const VISITS_MAX: usize = 256;
const EXPIRY_NOTE: &[u8] = b"The pack of this name has expired.\n";

/// Where the sweep has got to.
pub struct Sweeper<'a> {
    cx: &'a Context,
    scanned_to: Position,
    scan_began: Instant,
    /// By class.
    cursors: BTreeMap<u32, Position>,
    /// A manifest that the scan could not read. Its segment is kept.
    fault: Option<StoreError>,
}

impl<'a> Sweeper<'a> {
    pub fn new(cx: &'a Context) -> Sweeper<'a> {
        Sweeper {
            cx,
            scanned_to: Position(0),
            scan_began: cx.now().instant,
            cursors: BTreeMap::new(),
            fault: None,
        }
    }

    pub async fn run(mut self) {
        let (cx, mut finished) = (self.cx, None);
        loop {
            let (backed_up, extent) = cx.wait_for(|| self.next_round(finished)).await;
            match self.round(&backed_up, &extent).await {
                Ok(is_finished) => {
                    finished = is_finished.then_some(backed_up.name);
                    match &self.fault {
                        Some(fault) => cx.report(Job::Sweep, fault.clone().into()),
                        None => cx.log.tier.clear(Job::Sweep),
                    }
                }
                Err(error) => {
                    cx.report(Job::Sweep, error.into());
                    cx.sleep(Duration::from_secs(5)).await;
                }
            }
        }
    }

    /// What to sweep by, if there is anything to do. `finished` is the last backup by which all has been done.
    fn next_round(&mut self, finished: Option<BackupName>) -> Option<(Arc<BackedUp>, Arc<Extent>)> {
        let (backed_up, extent) = (self.cx.backed_up.load_full()?, self.cx.logged_extent()?);
        let segments = (extent.end - extent.start) / self.cx.log.geometry.segment_bytes;
        let (now, is_scanned) = (self.cx.now().instant, self.scanned_to >= backed_up.name.end);
        if is_scanned && now - self.scan_began >= RESCAN_AFTER_MIN.max(Duration::from_secs(segments as u64)) {
            (self.scanned_to, self.scan_began, self.fault) = (Position(0), now, None);
        }
        let has_work = finished != Some(backed_up.name) || self.scanned_to < backed_up.name.end;
        (has_work && self.cx.is_alone.load(SeqCst)).then_some((backed_up, extent))
    }

    /// Returns whether all has been done that this backup allows.
    async fn round(&mut self, backed_up: &BackedUp, extent: &Extent) -> Result<bool, StoreError> {
        // A restore that has taken an older backup wrote its lease before this backup was there.
        if !self.cx.has_only_lease().await? {
            self.cx.is_alone.store(false, SeqCst);
            return Ok(false);
        }
        self.remove_old_segments(backed_up.name).await?;
        let (geometry, end) = (self.cx.log.geometry, backed_up.name.end);
        let mut is_finished = true;
        for (class, from) in self.cursors.clone() {
            let mut rest = geometry.segments(from.max(extent.start), end.min(self.scanned_to));
            let mut stopped_at = None;
            for segment in rest.by_ref().take(VISITS_MAX) {
                if self.visit(segment, backed_up, extent).await?.contains(&class) {
                    stopped_at = Some(segment);
                    break;
                }
            }
            if stopped_at.is_none() {
                stopped_at = rest.next();
                is_finished &= stopped_at.is_none();
            }
            match stopped_at {
                Some(segment) => self.cursors.insert(class, segment.0),
                None => self.cursors.remove(&class),
            };
        }
        self.scanned_to = self.scanned_to.max(extent.start);
        for segment in geometry.segments(self.scanned_to, end).take(VISITS_MAX) {
            for class in self.visit(segment, backed_up, extent).await? {
                let cursor = self.cursors.entry(class).or_insert(segment.0);
                *cursor = segment.0.min(*cursor);
            }
            self.scanned_to = geometry.segment_end(segment.0);
        }
        Ok(is_finished)
    }

    /// Deletes what it can of one segment, and returns the classes of the packs that stay.
    async fn visit(
        &mut self,
        segment: Segment,
        backed_up: &BackedUp,
        extent: &Extent,
    ) -> Result<BTreeSet<u32>, StoreError> {
        let (cx, writer) = (self.cx, extent.writer_at(segment.0).unwrap_or_default());
        let manifest = match cx.read_manifest(segment, writer).await {
            Ok(manifest) => manifest,
            Err(error @ StoreError::Failed(_)) => return Err(error),
            Err(fault) => {
                self.fault = Some(fault);
                return Ok(BTreeSet::new());
            }
        };
        let (names, kept) = (cx.names(segment, writer), packs_to_keep(segment, &manifest, backed_up));
        let listed = cx.store.list(&names.directory()).await?;
        cx.wait_until(|| cx.is_alone.load(SeqCst)).await;

        let full_name = |name: &str| format!("{}/{name}", names.directory());
        let leftovers =
            listed.iter().filter(|it| names::writer_of(&it.name).is_some_and(|other| other != writer));
        try_join_all(leftovers.map(|it| cx.store.delete(&full_name(&it.name))).collect::<Vec<_>>()).await?;
        let present: BTreeSet<_> = listed.iter().map(|it| full_name(&it.name)).collect();
        let expired = (0..manifest.packs.len() as u32)
            .filter(|number| !kept.contains(number) && present.contains(&names.pack(*number)));
        try_join_all(expired.map(|number| expire(cx, names, number)).collect::<Vec<_>>()).await?;

        if segment.0 == cx.extent().start {
            if kept.is_empty() {
                cx.change_extent(|extent| extent.start = cx.log.geometry.segment_end(segment.0));
            }
            let oldest_ms = manifest.times.of_segment().oldest_ms;
            cx.log
                .tier
                .figures
                .oldest_ms
                .store(if kept.is_empty() || oldest_ms == i64::MAX { 0 } else { oldest_ms }, Relaxed);
        }
        Ok(kept.into_iter().map(|number| manifest.packs[number as usize].class).collect())
    }

    /// Removes the segments that only older backups reach back to, and then those backups.
    async fn remove_old_segments(&self, newest: BackupName) -> Result<(), StoreError> {
        let (store, geometry) = (&*self.cx.store, self.cx.log.geometry);
        let mut older = BackupName::list(store, geometry.log_id).await?;
        older.retain(|it| *it < newest);
        let from = older.iter().map(|it| it.start).fold(newest.start, Ord::min);
        for segment in geometry.segments(from, newest.start) {
            let directory = names::segment_directory(geometry.log_id, segment);
            let listed = store.list(&directory).await?;
            self.cx.wait_until(|| self.cx.is_alone.load(SeqCst)).await;
            let deletions: Vec<_> =
                listed.iter().map(|it| store.delete(&format!("{directory}/{}", it.name))).collect();
            try_join_all(deletions).await?;
        }
        for backup in older {
            store.delete(&backup.object(geometry.log_id)).await?;
        }
        Ok(())
    }
}

fn packs_to_keep(segment: Segment, manifest: &Manifest, backed_up: &BackedUp) -> BTreeSet<u32> {
    let retained =
        manifest.rows.iter().filter(|row| row.count > 0 && !backed_up.has_expired(row.key, row.end()));
    let pending = (0..).zip(&manifest.packs).filter(|(_, pack)| {
        pack.class == PENDING_CLASS && segment.0 + *pack.offsets.end() as usize >= backed_up.first_pending
    });
    retained.map(|row| row.pack).chain(pending.map(|(number, _)| number)).collect()
}

/// The note goes first. It lets a lookup tell a pack that has expired from one that is lost.
async fn expire(cx: &Context, names: SegmentNames, number: u32) -> Result<(), StoreError> {
    cx.store.put(&names.expiry_note(number), vec![Bytes::from_static(EXPIRY_NOTE)]).await?;
    cx.store.delete(&names.pack(number)).await
}
