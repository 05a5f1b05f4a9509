//! Uploads the full segments, one after another.
//!
//! A segment is read and repacked a stretch at a time, while the stretch before it is being stored. Its manifest goes last.
//! A failed request is repeated with the same bytes, so one that arrives late does no harm.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::join_all;

use super::context::{Context, Failure};
use super::repack::Repacker;

use crate::log::tier::manifest::{BlockTimes, Manifest, Row, Times};
use crate::log::tier::store::Reply;
use crate::log::tier::{Job, StoreError};
use crate::log::{Frame, LogError, Position, QueueKey, Scanner, Segment};
use crate::model::QueueOffset;

/// A stretch is this part of `--memory`. About three are in memory at once.
const STRETCHES_PER_MEMORY: usize = 32;
const STRETCH_BYTES_MAX: usize = 64 << 20;
/// A write that arrives behind a read waits for it, so reads are short.
const READ_BYTES: usize = 256 << 10;

/// Carries over from one manifest to the next.
pub struct Uploader<'a> {
    cx: &'a Context,
    times: BlockTimes,
    /// Where each queue with messages in the tier ends, and a position that its last message lies before.
    ends: BTreeMap<QueueKey, (QueueOffset, Position)>,
}

/// An object that is being stored.
struct Put {
    name: String,
    parts: Vec<Bytes>,
    /// The first attempt, which is under way.
    reply: Reply<()>,
}

impl<'a> Uploader<'a> {
    /// Finds where the tier ends. That proves that the store is the one which has the log's earlier segments.
    pub async fn begin(cx: &'a Context) -> Result<Uploader<'a>, Failure> {
        let (extent, local_start, geometry) = (cx.extent().clone(), cx.log.start.get(), cx.log.geometry);
        let mut uploader = Uploader { cx, times: BlockTimes::all(Times::UNKNOWN), ends: BTreeMap::new() };
        let mut end = extent.end;
        while end > extent.start {
            let segment = geometry.segment(Position(end.0 - 1));
            match cx.read_manifest(segment, extent.writer_before(end).unwrap_or_default()).await {
                Ok(manifest) => {
                    uploader.note_ends(manifest.rows.iter().map(|row| (row.key, row.end())), end);
                    uploader.times = manifest.times;
                    break;
                }
                // The disk still has this segment, so it can be uploaded again.
                Err(StoreError::NotFound(_) | StoreError::Damaged(_)) if segment.0 >= local_start => {
                    end = segment.0
                }
                Err(error) => return Err(error.into()),
            }
        }
        if !extent.exists() || (end == extent.start && (end < extent.end || end < local_start)) {
            tracing::info!(position = local_start.0, "the tier begins here");
            cx.change_extent(|extent| extent.begin(local_start, cx.writer));
        } else if end < extent.end {
            tracing::warn!(
                position = end.0,
                "the tier has lost its newest segments, so they are uploaded again"
            );
            cx.change_extent(|extent| extent.cut(end, cx.writer));
        }
        Ok(uploader)
    }

    pub async fn run(mut self) {
        let cx = self.cx;
        loop {
            let segment = Segment(cx.extent().end);
            cx.wait_until(|| segment.0 < cx.log.indexed.get()).await;
            self.upload(segment).await;
            cx.change_extent(|extent| extent.extend(cx.log.geometry.segment_end(segment.0), cx.writer));
        }
    }

    async fn upload(&mut self, segment: Segment) {
        let (cx, log) = (self.cx, &*self.cx.log);
        let (names, end) = (cx.names(segment, cx.writer), log.geometry.segment_end(segment.0));
        let (mut repacker, mut storing) = (Repacker::new(log.geometry, segment), Vec::new());
        // Only a repair lets a segment go that the tier lacks.
        let mut position = segment.0.max(log.start.get());
        while position < end {
            let frames = cx.insist(Job::Upload, || ready(self.read_stretch(position, end))).await;
            position = frames.last().map_or(end, |last| last.header.end());
            let packs = repacker.pack(&frames, |topic| log.retention_of(topic));
            drop(frames);
            let started =
                packs.into_iter().map(|(number, parts)| self.start(names.pack(number), parts)).collect();
            self.finish(std::mem::replace(&mut storing, started)).await;
        }
        self.finish(storing).await;
        let manifest = self.manifest(segment, repacker).encode(&log.geometry, segment);
        self.finish(vec![self.start(names.manifest(), vec![manifest.into()])]).await;
    }

    /// The next frames, each of them checked.
    fn read_stretch(&self, mut position: Position, end: Position) -> Result<Vec<Frame>, LogError> {
        let log = &*self.cx.log;
        let end = end.min(position + STRETCH_BYTES_MAX.min(log.settings.memory_bytes / STRETCHES_PER_MEMORY));
        let (mut scanner, mut frames) = (Scanner::tolerant(&*log.disk, log.geometry, READ_BYTES), Vec::new());
        while position < end {
            let frame = scanner.frame(position)?;
            let frame =
                frame.ok_or_else(|| log.damage_at(position, "a frame is missing or fails its checksum"))?;
            position = frame.header.end();
            frames.push(frame);
        }
        Ok(frames)
    }

    fn manifest(&mut self, segment: Segment, Repacker { packs, mut rows, times, .. }: Repacker) -> Manifest {
        let geometry = &self.cx.log.geometry;
        let end = geometry.segment_end(segment.0);
        if let Some(backed_up) = &*self.cx.backed_up.load() {
            self.ends.retain(|&key, &mut (offset, before)| {
                before > backed_up.name.end || !backed_up.has_expired(key, offset)
            });
        }
        self.note_ends(rows.iter().map(|row| (row.key, row.end())), end);
        let idle = self.ends.iter().filter(|(_, (_, before))| *before < end);
        rows.extend(idle.map(|(&key, &(offset, _))| Row::empty(key, offset)));
        rows.sort_unstable_by_key(|row| (row.key, row.first));
        self.times = self.times.followed_by(geometry, segment, times);
        Manifest { times: self.times, packs, rows }
    }

    /// Each queue's ends come in order.
    fn note_ends(&mut self, ends: impl Iterator<Item = (QueueKey, QueueOffset)>, before: Position) {
        self.ends.extend(ends.map(|(key, end)| (key, (end, before))));
    }

    fn start(&self, name: String, parts: Vec<Bytes>) -> Put {
        Put { reply: self.cx.store.put(&name, parts.clone()), name, parts }
    }

    /// Returns once all of these are stored.
    async fn finish(&self, puts: Vec<Put>) {
        let cx = self.cx;
        let finish_one = |Put { name, parts, reply }: Put| async move {
            if reply.await.is_err() {
                cx.insist(Job::Upload, || cx.store.put(&name, parts.clone())).await;
            }
            cx.log
                .tier
                .figures
                .uploaded_bytes
                .fetch_add(parts.iter().map(|part| part.len() as u64).sum(), Relaxed);
        };
        join_all(puts.into_iter().map(finish_one)).await;
    }
}
