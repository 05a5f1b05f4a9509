//! A shard's requests to the tier's store. It bounds them, checks what they bring, and puts that into the cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::FutureExt;

use super::cache::{Cache, GROUPS_MIN, GROUPS_SHARE, GroupId, Records};
use crate::log::index::keys::Keys;
use crate::log::index::{Entry, Gap};
use crate::log::read::disk_reads::Urgency;
use crate::log::read::miss::{Medium, Miss};
use crate::log::tier::manifest::Row;
use crate::log::tier::names::SegmentNames;
use crate::log::tier::pages::{MANIFEST, PAGE_BYTES, TableId, WORDS_PER_PAGE};
use crate::log::tier::store::Reply;
use crate::log::tier::{Store, StoreError, pack};
use crate::log::{Log, Position};

const GROUP_PAGES: usize = 8;
const GROUP_WORDS: usize = GROUP_PAGES * WORDS_PER_PAGE;
/// The most requests in flight. Read-ahead leaves a quarter of them, and of the bytes, to the reads that are awaited.
const REQUESTS_MAX: usize = 64;
/// One poll takes in about this much, since checking it keeps the shard from its sockets.
const POLL_BYTES_MAX: usize = 1 << 20;

/// What a request is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Want {
    Group(GroupId),
    Chunk(Row),
    Record(Position),
}

/// A table, and the byte of its object at which it begins.
#[derive(Clone, Copy)]
pub struct Table {
    pub id: TableId,
    pub at: u32,
}

struct Request {
    want: Want,
    object: TableId,
    name: String,
    bytes: usize,
    /// It gives `None` if the object is a pack that has expired.
    reply: Reply<Option<Bytes>>,
}

/// Owns a shard's cache of the tier, and the requests that fill it.
pub struct Fetcher {
    pub log: Arc<Log>,
    pub cache: Cache,
    pub budget_bytes: usize,
    /// Whether the requests that are started now are awaited.
    pub urgency: Urgency,
    /// Rings the shard's bell.
    waker: Waker,
    requests: Vec<Request>,
    /// The requests that failed in the last poll, for those who waited for them.
    failures: Vec<(Want, String)>,
}

impl Fetcher {
    pub fn new(log: Arc<Log>, waker: Waker, budget_bytes: usize) -> Fetcher {
        let (cache, requests, failures) = Default::default();
        Fetcher { log, cache, budget_bytes, urgency: Urgency::Awaited, waker, requests, failures }
    }

    /// Takes in finished requests, and tells whether there were any. They stay cached at least until the next poll.
    pub fn poll(&mut self) -> bool {
        self.cache.trim(self.budget_bytes);
        self.failures.clear();
        let (before, mut index, mut taken_bytes) = (self.requests.len(), 0, 0);
        while let Some(request) = self.requests.get_mut(index) {
            if taken_bytes >= POLL_BYTES_MAX {
                self.waker.wake_by_ref();
                break;
            }
            let Poll::Ready(outcome) = request.reply.as_mut().poll(&mut Context::from_waker(&self.waker))
            else {
                index += 1;
                continue;
            };
            let request = self.requests.remove(index);
            taken_bytes += request.bytes;
            let outcome = outcome.and_then(|bytes| {
                self.take_in(request.want, request.object, bytes).ok_or(StoreError::Damaged(request.name))
            });
            if let Err(error) = outcome {
                self.log.tier.report_failed_read(&error.to_string());
                self.failures.push((request.want, error.to_string()));
            }
        }
        self.requests.len() < before
    }

    /// `N` words of a table. `None` if it is that of a pack that has expired.
    pub fn words<const N: usize>(&mut self, table: Table, first: usize) -> Result<Option<[u64; N]>, Miss> {
        let mut words = [0; N];
        for (index, word) in (first..).zip(&mut words) {
            let group = GroupId { table: table.id, number: index / GROUP_WORDS };
            *word = match self.cache.group(group) {
                Some(None) => return Ok(None),
                Some(Some(words)) if let Some(&word) = words.get(index % GROUP_WORDS) => word,
                Some(Some(_)) => {
                    self.cache.discard_group(group);
                    return Err(self.fail(table.id, StoreError::Damaged));
                }
                None => {
                    let len = (GROUP_PAGES * PAGE_BYTES) as u64;
                    let at = u64::from(table.at) + group.number as u64 * len;
                    return Err(self.request(Want::Group(group), table.id, at..at + len));
                }
            };
        }
        Ok(Some(words))
    }

    /// How many full groups of pages the cache keeps.
    pub fn groups_max(&self) -> usize {
        GROUPS_MIN.max(self.budget_bytes / GROUPS_SHARE / (GROUP_PAGES * PAGE_BYTES))
    }

    pub fn is_requested(&self, want: Want) -> bool {
        self.requests.iter().any(|request| request.want == want)
    }

    /// Starts a request if there is room for it, and returns what to tell the one who wants its bytes.
    pub fn request(&mut self, want: Want, object: TableId, range: Range<u64>) -> Miss {
        if let Some((_, cause)) = self.failures.iter().find(|(failed, _)| *failed == want) {
            return Miss::Failed(cause.clone());
        }
        if self.is_requested(want) {
            return Miss::Pending(Medium::Tier);
        }
        self.request_together(object, &[(want, range)])
    }

    /// Like [`Fetcher::request`], for parts of an object that follow each other and have not been requested. The store gets
    /// one request for them all, but each part is checked and cached by itself.
    pub fn request_together(&mut self, object: TableId, parts: &[(Want, Range<u64>)]) -> Miss {
        let whole = parts[0].1.start..parts[parts.len() - 1].1.end;
        if !self.has_room(parts.len(), (whole.end - whole.start) as usize) {
            return Miss::Pending(Medium::Tier);
        }
        let Some(settings) = self.log.tier.settings() else {
            return Miss::Failed(
                "the messages are in the log's tier, and this broker has no --tier-url".into(),
            );
        };
        let Some(names) = self.names(object) else {
            return Miss::Failed("the messages have just expired".into());
        };
        let name = name_of(names, object);
        let note = (object.object != MANIFEST).then(|| names.expiry_note(object.object));
        let read = read_unless_expired(settings.store.clone(), &name, whole.clone(), note).shared();
        for (want, range) in parts {
            let (at, bytes) = ((range.start - whole.start) as usize, (range.end - range.start) as usize);
            // An object can end before the range does.
            let cut = move |all: Bytes| all.slice(at.min(all.len())..(at + bytes).min(all.len()));
            let reply = Box::pin(read.clone().map(move |outcome| outcome.map(|all| all.map(cut))));
            self.requests.push(Request { want: *want, object, name: name.clone(), bytes, reply });
        }
        // The replies must be polled once before they can ring the bell.
        self.waker.wake_by_ref();
        Miss::Pending(Medium::Tier)
    }

    /// Reports that something is wrong with an object.
    pub fn fail(&self, object: TableId, error: fn(String) -> StoreError) -> Miss {
        let cause =
            error(self.names(object).map(|names| name_of(names, object)).unwrap_or_default()).to_string();
        self.log.tier.report_failed_read(&cause);
        Miss::Failed(cause)
    }

    fn names(&self, TableId { segment, .. }: TableId) -> Option<SegmentNames> {
        let writer = self.log.tier.extent().writer_at(segment.0)?;
        Some(SegmentNames { log_id: self.log.geometry.log_id, segment, writer })
    }

    fn has_room(&self, count: usize, bytes: usize) -> bool {
        let quarters = if self.urgency == Urgency::Awaited { 4 } else { 3 };
        let in_flight: usize = self.requests.iter().map(|request| request.bytes).sum();
        self.requests.is_empty()
            || (self.requests.len() + count <= REQUESTS_MAX / 4 * quarters
                && in_flight + bytes <= self.budget_bytes / 8 * quarters)
    }

    /// Caches what a request has brought. Returns `None` if that is damaged or is not what was asked for.
    fn take_in(&mut self, want: Want, object: TableId, bytes: Option<Bytes>) -> Option<()> {
        let geometry = self.log.geometry;
        self.log.tier.figures.read_bytes.fetch_add(bytes.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        match (want, bytes) {
            (Want::Group(group), Some(pages)) => {
                let words = object.decode(&geometry, group.number * GROUP_PAGES, &pages)?;
                self.cache.insert_group(group, Some(words));
            }
            (Want::Group(group), None) => self.cache.insert_group(group, None),
            (Want::Chunk(row), Some(bytes)) => {
                let records = pack::records(&geometry, object.segment, &bytes)?;
                let (mut entries, mut keys) = (Vec::with_capacity(records.len()), Keys::default());
                for (expected, record) in row.first.onwards().zip(&records) {
                    let (key, offset, entry) = Entry::of(record, &mut keys)?;
                    entries.push(((key, offset) == (row.key, expected)).then_some(entry)?);
                }
                if entries.len() != row.count as usize {
                    return None;
                }
                let bytes = records.iter().map(|record| bytes.slice_ref(record.bytes)).collect();
                self.cache.insert_records(Records { chunk: Some((row.key, row.first)), entries, bytes });
            }
            // Only a broker that was restored from an old backup still counts such messages as retained.
            (Want::Chunk(row), None) => {
                let entries =
                    vec![Gap { from: row.first, to: row.end(), store_ms: 0 }.entry(); row.count as usize];
                self.cache.insert_records(Records {
                    chunk: Some((row.key, row.first)),
                    entries,
                    bytes: Vec::new(),
                });
            }
            (Want::Record(position), Some(bytes)) => {
                let records = pack::records(&geometry, object.segment, &bytes)?;
                let record = records.first().filter(|record| record.position == position)?;
                let entries =
                    vec![Entry { position, len: record.bytes.len() as u32, tag_hash: 0, store_ms: 0 }];
                self.cache.insert_records(Records {
                    chunk: None,
                    entries,
                    bytes: vec![bytes.slice_ref(record.bytes)],
                });
            }
            (Want::Record(_), None) => self.cache.forget_table(object),
        }
        Some(())
    }
}

fn name_of(names: SegmentNames, object: TableId) -> String {
    if object.object == MANIFEST { names.manifest() } else { names.pack(object.object) }
}

/// An object that is missing counts as expired only if the store has the `note` that says so.
fn read_unless_expired(
    store: Arc<dyn Store>,
    name: &str,
    range: Range<u64>,
    note: Option<String>,
) -> Reply<Option<Bytes>> {
    let read = store.get(name, Some(range));
    Box::pin(async move {
        match (read.await, note) {
            (Err(missing @ StoreError::NotFound(_)), Some(note)) => {
                match store.get(&note, Some(0..1)).await {
                    Ok(_) => Ok(None),
                    Err(StoreError::NotFound(_)) => Err(missing),
                    Err(error) => Err(error),
                }
            }
            (outcome, _) => outcome.map(Some),
        }
    })
}
