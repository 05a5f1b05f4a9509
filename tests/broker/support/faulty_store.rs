//! An object store in memory that fails on demand, on the simulation's clock.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use bytes::Bytes;
use kerolox::internals::tier::{Listed, Reply, Store, StoreError};

/// The real store's requests end in an error after this long.
const TIMEOUT_MS: i64 = 8000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    Down,
    Hanging,
    /// Every other request fails, and half of those have taken effect all the same.
    Throttling,
    Full,
    ShortReads,
    DamagedReads,
}

#[derive(Clone, Debug, Default)]
pub struct FaultyStore(Arc<Mutex<State>>);

#[derive(Debug, Default)]
pub struct State {
    /// With the time of their writing.
    pub objects: BTreeMap<String, (Bytes, i64)>,
    pub fault: Fault,
    pub latency_ms: i64,
    pub read_bytes: usize,
    pub requests: usize,
    /// The length of each read from a pack.
    pub pack_reads: Vec<usize>,
    now_ms: i64,
}

impl FaultyStore {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Several brokers can share a store, so its clock is the fastest of theirs.
    pub fn set_time(&self, now_ms: i64) {
        let state = &mut *self.state();
        state.now_ms = now_ms.max(state.now_ms);
    }

    pub fn names(&self, part: &str) -> Vec<String> {
        self.state().objects.keys().filter(|name| name.contains(part)).cloned().collect()
    }

    pub fn bytes_in_packs(&self) -> usize {
        self.state()
            .objects
            .iter()
            .filter(|(name, _)| name.ends_with(".pack"))
            .map(|(_, (bytes, _))| bytes.len())
            .sum()
    }

    /// The request takes effect at once, and its answer comes later.
    fn request<T: Send + 'static>(&self, act: impl FnOnce(&mut State) -> Result<T, StoreError>) -> Reply<T> {
        let state = &mut *self.state();
        state.requests += 1;
        let failed = || Err(StoreError::Failed("the store is down".into()));
        let outcome = match (state.fault, state.requests % 4) {
            (Fault::Down | Fault::Hanging, _) | (Fault::Throttling, 0) => failed(),
            (Fault::Throttling, 2) => act(state).and(failed()),
            _ => act(state),
        };
        let due_ms = state.now_ms + if state.fault == Fault::Hanging { TIMEOUT_MS } else { state.latency_ms };
        let store = self.clone();
        Box::pin(async move {
            poll_fn(|_| if store.state().now_ms >= due_ms { Poll::Ready(()) } else { Poll::Pending }).await;
            outcome
        })
    }
}

impl Store for FaultyStore {
    fn get(&self, name: &str, range: Option<Range<u64>>) -> Reply<Bytes> {
        self.request(|state| {
            let (object, _) = state.objects.get(name).ok_or_else(|| StoreError::NotFound(name.into()))?;
            let range =
                range.map_or(0..object.len(), |it| it.start as usize..object.len().min(it.end as usize));
            let mut bytes =
                object.get(range).ok_or_else(|| StoreError::Failed("no such range".into()))?.to_vec();
            state.read_bytes += bytes.len();
            if name.ends_with(".pack") {
                state.pack_reads.push(bytes.len());
            }
            let middle = bytes.len() / 2;
            match state.fault {
                Fault::ShortReads => bytes.truncate(middle),
                Fault::DamagedReads => bytes[middle] ^= 1,
                _ => {}
            }
            Ok(bytes.into())
        })
    }

    fn put(&self, name: &str, parts: Vec<Bytes>) -> Reply<()> {
        self.request(|state| {
            if state.fault == Fault::Full {
                return Err(StoreError::Failed("the store is full".into()));
            }
            state.objects.insert(name.into(), (parts.concat().into(), state.now_ms));
            Ok(())
        })
    }

    fn list(&self, directory: &str) -> Reply<Vec<Listed>> {
        let prefix = if directory.is_empty() { String::new() } else { format!("{directory}/") };
        self.request(|state| {
            let inside = state
                .objects
                .range(prefix.clone()..)
                .map_while(|(name, (_, ms))| Some((name.strip_prefix(&prefix)?, *ms)));
            let found: BTreeMap<_, _> = inside
                .map(|(rest, ms)| rest.split_once('/').map_or((rest, ms), |(first, _)| (first, 0)))
                .collect();
            // Nothing may rely on the order.
            Ok(found
                .into_iter()
                .rev()
                .map(|(name, modified_ms)| Listed { name: name.into(), modified_ms })
                .collect())
        })
    }

    fn delete(&self, name: &str) -> Reply<()> {
        self.request(|state| {
            state.objects.remove(name);
            Ok(())
        })
    }
}
