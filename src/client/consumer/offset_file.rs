//! The directory in which a broadcast member keeps its offsets.
//!
//! `offsets.json` is replaced whole and synced, so a crash leaves either the old one or the new one. The member holds a
//! lock on the file `lock` while it runs.
//!
//! ```json
//! {"group": "caches", "client_id": "0A1B@7", "topics": {"prices": {"broker-a": {"0": 17, "1": 20}}}}
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use crate::client::{Error, Result, client_id};
use crate::model::MessageQueue;

const FILE: &str = "offsets.json";
const NEW_FILE: &str = "offsets.json.new";
const LOCK_FILE: &str = "lock";

/// A broadcast member's offsets, in memory and on disk. It has one for each queue that the member has ever read.
pub struct OffsetFile {
    directory: PathBuf,
    lock: File,
    contents: Mutex<Contents>,
    /// How many changes are on disk. A write holds this lock, so the commits that wait for it share the next write.
    saved_changes: Arc<tokio::sync::Mutex<u64>>,
}

/// What the file holds.
#[derive(Deserialize, Serialize)]
struct Contents {
    group: String,
    client_id: String,
    /// The offsets by topic, broker and queue. A topic is listed from the member's first connection with it, even if it
    /// had no queue then.
    topics: BTreeMap<String, BTreeMap<String, BTreeMap<u32, u64>>>,
    /// Counts the changes since the file was read.
    #[serde(skip)]
    changes: u64,
}

impl Contents {
    fn set(&mut self, queue: MessageQueue, offset: u64) {
        let queues = self.topics.entry(queue.topic).or_default().entry(queue.broker_name).or_default();
        self.changes += u64::from(queues.insert(queue.queue_id, offset) != Some(offset));
    }
}

impl OffsetFile {
    /// Locks the directory and reads it. Without `id`, the member keeps the client id that it had before.
    pub async fn open(directory: PathBuf, group: String, id: Option<String>) -> Result<OffsetFile> {
        let (lock, mut contents) =
            in_directory(&directory, move |directory| Ok((take_lock(directory)?, read(directory, group)?)))
                .await?;
        if let Some(id) = id {
            contents.client_id = id;
        }
        Ok(OffsetFile { directory, lock, contents: Mutex::new(contents), saved_changes: Arc::default() })
    }

    pub fn client_id(&self) -> String {
        self.contents().client_id.clone()
    }

    pub fn knows(&self, topic: &str) -> bool {
        self.contents().topics.contains_key(topic)
    }

    pub fn offset(&self, queue: &MessageQueue) -> Option<u64> {
        self.contents().topics.get(&queue.topic)?.get(&queue.broker_name)?.get(&queue.queue_id).copied()
    }

    pub fn offsets_in(&self, topic: &str) -> Vec<(MessageQueue, u64)> {
        let mut offsets = Vec::new();
        for (broker, queues) in self.contents().topics.get(topic).into_iter().flatten() {
            let queue =
                |queue_id| MessageQueue { broker_name: broker.clone(), queue_id, topic: topic.to_owned() };
            offsets.extend(queues.iter().map(|(&queue_id, &offset)| (queue(queue_id), offset)));
        }
        offsets
    }

    /// Adds new topics with their starting offsets. It always writes, so a directory that is read-only shows at once.
    pub async fn begin(&self, topics: Vec<String>, starts: Vec<(MessageQueue, u64)>) -> Result<()> {
        self.change(|contents| {
            contents.topics.extend(topics.into_iter().map(|topic| (topic, BTreeMap::new())));
            starts.into_iter().for_each(|(queue, offset)| contents.set(queue, offset));
            contents.changes += 1;
        })
        .await
    }

    /// Returns once the offset is on disk.
    pub async fn commit(&self, queue: &MessageQueue, offset: u64) -> Result<()> {
        self.change(|contents| contents.set(queue.clone(), offset)).await
    }

    /// Waits for the last write, and frees the directory for a successor.
    pub async fn close(&self) -> Result<()> {
        let _no_write = self.saved_changes.lock().await;
        self.lock.unlock().map_err(|cause| Error::Storage { directory: self.directory.clone(), cause })
    }

    async fn change(&self, change: impl FnOnce(&mut Contents)) -> Result<()> {
        let needed = {
            let mut contents = self.contents();
            change(&mut contents);
            contents.changes
        };
        let mut saved_changes = self.saved_changes.clone().lock_owned().await;
        if *saved_changes >= needed {
            return Ok(());
        }
        let (bytes, changes) = {
            let contents = self.contents();
            (serde_json::to_vec_pretty(&*contents).expect("it is plain data"), contents.changes)
        };
        // The write owns the lock, so that no other can begin even if this future is dropped.
        in_directory(&self.directory, move |directory| {
            write(directory, &bytes)?;
            *saved_changes = changes;
            Ok(())
        })
        .await
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no holder panics")
    }
}

/// Does work on the disk, on a thread that may block.
async fn in_directory<T: Send + 'static>(
    directory: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let owned = directory.to_owned();
    let outcome = tokio::task::spawn_blocking(move || work(&owned)).await.map_err(io::Error::from).flatten();
    outcome.map_err(|cause| Error::Storage { directory: directory.to_owned(), cause })
}

fn take_lock(directory: &Path) -> io::Result<File> {
    if directory.as_os_str().is_empty() {
        return Err(io::Error::other("the path is empty"));
    }
    fs::create_dir_all(directory)?;
    let lock = File::create(directory.join(LOCK_FILE))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another member uses it: give each its own")),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// A damaged file is an error, because a member that began anew would skip messages.
fn read(directory: &Path, group: String) -> io::Result<Contents> {
    let bytes = match fs::read(directory.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Contents { group, client_id: client_id(), topics: BTreeMap::new(), changes: 0 });
        }
        bytes => bytes?,
    };
    let contents: Contents = serde_json::from_slice(&bytes).map_err(|cause| {
        io::Error::other(format!("{FILE} is damaged ({cause}): restore it, or delete it to begin anew"))
    })?;
    if contents.group != group {
        return Err(io::Error::other(format!("it has the offsets of group {}, not {group}", contents.group)));
    }
    Ok(contents)
}

fn write(directory: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(directory.join(NEW_FILE))?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(directory.join(NEW_FILE), directory.join(FILE))?;
    // Only Unix can sync a directory.
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}
