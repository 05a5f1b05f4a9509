//! The names in a data directory, and the wrapping that its small files share.
//!
//! ```text
//! u32 checksum of the rest | 4 bytes of magic | u16 version | u16 zero | u32 length | payload | zeros
//! ```

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::FORMAT_VERSION;
use crate::log::{Geometry, LogError, Position, Result, Segment};
use crate::runtime::buffer::{self, BLOCK_BYTES, round_up};
use crate::runtime::{Disk, File, disk};

pub const IDENTITY: &str = "identity";
pub const MARK: &str = "mark";
pub const INTENT: &str = "intent";
/// The controller's file. The controller writes it even while the log is closed.
pub const RAFT: &str = "raft";
pub const RAFT_MAGIC: &[u8; 4] = b"KRXR";
/// The name server's keys and values. They too are written while the log is closed.
pub const VALUES: &str = "values";
pub const VALUES_MAGIC: &[u8; 4] = b"KRXV";
pub(crate) const CUT_MAGIC: &[u8; 4] = b"KRXT";
const SEGMENT: &str = ".log";
const INDEX: &str = ".index";
const CHECKPOINT: &str = ".checkpoint";
/// Ends the name of a file until it is whole and synced.
const DRAFT: &str = ".kerolox-draft";
const DAMAGED: &str = ".damaged";
const WRAPPING_BYTES: usize = 16;
/// A write that arrives behind a read waits for it, so a large file is read in pieces.
const READ_BYTES_MAX: usize = 1 << 20;

pub fn segment(segment: Segment) -> String {
    format!("{:020}{SEGMENT}", segment.0)
}

pub fn index(segment: Segment) -> String {
    format!("{:020}{INDEX}", segment.0)
}

pub fn checkpoint(position: Position) -> String {
    format!("{position:020}{CHECKPOINT}")
}

/// The file in which recovery keeps frames that were never acknowledged.
pub fn cut(position: Position, epoch: u64) -> String {
    format!("{position:020}-{epoch}.cut")
}

/// The file in which a repair keeps the blocks that it replaces.
pub fn damaged_blocks(position: Position, epoch: u64) -> String {
    format!("{position:020}-{epoch}{DAMAGED}")
}

/// The name under which a damaged file is kept. Nothing reads it there.
pub fn name_aside(name: &str) -> String {
    format!("{name}{DAMAGED}")
}

/// Durably renames a damaged file to its [`name_aside`], and returns that name.
pub fn set_aside(disk: &dyn Disk, name: &str) -> disk::Result<String> {
    let kept = name_aside(name);
    disk.rename(name, &kept)?;
    disk.sync_names().map(|()| kept)
}

/// Opens a segment that may be missing or cut short, and gives it its full size.
pub(crate) fn open_whole_segment(disk: &dyn Disk, geometry: &Geometry, which: Segment) -> disk::Result<File> {
    let (name, size) = (segment(which), geometry.segment_bytes as u64);
    let file = match disk.open(&name) {
        Err(error) if error.is_not_found() => {
            publish(disk, &name, |file| disk.allocate(file, size))?;
            disk.open(&name)?
        }
        opened => opened?,
    };
    extend(disk, &file, size)?;
    Ok(file)
}

/// Durably gives a file that is shorter than `size` that size.
pub(crate) fn extend(disk: &dyn Disk, file: &File, size: u64) -> disk::Result<()> {
    if disk.size(file)? < size {
        disk.allocate(file, size)?;
        disk.sync(file)?;
    }
    Ok(())
}

/// The log's files in a directory at one moment, each kind in order of position.
#[derive(Debug, Default)]
pub struct Listing {
    pub has_identity: bool,
    pub segments: Vec<Segment>,
    pub indexes: Vec<Segment>,
    pub checkpoints: Vec<Position>,
    /// Files that a crash left half written.
    pub drafts: Vec<String>,
}

impl Listing {
    pub fn read(disk: &dyn Disk) -> disk::Result<Listing> {
        let mut names = disk.list()?;
        names.sort_unstable();
        let numbered = |suffix: &'static str| {
            let digits = names.iter().filter_map(move |name| name.strip_suffix(suffix));
            digits.filter(|digits| digits.len() == 20).filter_map(|digits| digits.parse().ok()).map(Position)
        };
        let is_draft =
            |name: &&String| name.ends_with(DRAFT) && !name.starts_with(RAFT) && !name.starts_with(VALUES);
        Ok(Listing {
            has_identity: names.iter().any(|name| name == IDENTITY),
            segments: numbered(SEGMENT).map(Segment).collect(),
            indexes: numbered(INDEX).map(Segment).collect(),
            checkpoints: numbered(CHECKPOINT).collect(),
            drafts: names.iter().filter(is_draft).cloned().collect(),
        })
    }

    /// Whether a log was ever made in the directory.
    pub(crate) fn has_log(&self) -> bool {
        self.has_identity || !self.segments.is_empty() || !self.checkpoints.is_empty()
    }

    pub(crate) fn has(&self, segment: Segment) -> bool {
        self.segments.binary_search(&segment).is_ok()
    }
}

/// Makes a file that, even across a power cut, is either whole under `name` or not there.
pub(crate) fn publish(
    disk: &dyn Disk,
    name: &str,
    fill: impl FnOnce(&File) -> disk::Result<()>,
) -> disk::Result<()> {
    let draft = format!("{name}{DRAFT}");
    let file = disk.create(&draft)?;
    if let Err(error) = fill(&file).and_then(|()| disk.sync(&file)).and_then(|()| disk.rename(&draft, name)) {
        // If this fails too, the next start removes it.
        let _ = disk.remove(&draft);
        return Err(error);
    }
    disk.sync_names()
}

pub(crate) fn publish_bytes(disk: &dyn Disk, name: &str, bytes: &[u8]) -> disk::Result<()> {
    publish(disk, name, |file| disk.write(file, 0, bytes))
}

/// Replaces a small file, durably and in one step.
pub fn store(disk: &dyn Disk, name: &str, magic: &[u8; 4], payload: &[u8]) -> disk::Result<()> {
    publish_bytes(disk, name, &wrap(magic, &[payload]))
}

/// A small file's payload, if the file exists.
pub fn load(disk: &dyn Disk, name: &str, magic: &[u8; 4]) -> Result<Option<Bytes>> {
    let Some(bytes) = if_present(read_all(disk, name))? else { return Ok(None) };
    Ok(Some(bytes.slice_ref(unwrap(name, magic, &bytes)?)))
}

pub(crate) fn remove_if_present(disk: &dyn Disk, name: &str) -> disk::Result<()> {
    if_present(disk.remove(name)).map(drop)
}

/// Turns the error for a missing file into `None`.
pub(crate) fn if_present<T>(outcome: disk::Result<T>) -> disk::Result<Option<T>> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Reads all of a file's whole blocks.
pub(crate) fn read_all(disk: &dyn Disk, name: &str) -> disk::Result<Bytes> {
    read_whole(disk, &disk.open(name)?)
}

pub(crate) fn read_whole(disk: &dyn Disk, file: &File) -> disk::Result<Bytes> {
    let size = disk.size(file)? as usize / BLOCK_BYTES * BLOCK_BYTES;
    if size <= READ_BYTES_MAX {
        return disk.read(file, 0, size);
    }
    let mut all = buffer::aligned(size);
    while all.len() < size {
        all.extend_from_slice(&disk.read(file, all.len() as u64, READ_BYTES_MAX.min(size - all.len()))?);
    }
    Ok(all.freeze())
}

/// Builds a small file whose payload is `parts`, joined.
pub(crate) fn wrap(magic: &[u8; 4], parts: &[&[u8]]) -> BytesMut {
    let length = parts.iter().map(|part| part.len()).sum::<usize>();
    let mut out = buffer::aligned(round_up(WRAPPING_BYTES + length));
    out.put_u32(0);
    out.put_slice(magic);
    out.put_u16(FORMAT_VERSION);
    out.put_u16(0);
    out.put_u32(length as u32);
    parts.iter().for_each(|part| out.put_slice(part));
    let checksum = crc32fast::hash(&out[4..]);
    (&mut out[..]).put_u32(checksum);
    out.resize(round_up(out.len()), 0);
    out
}

/// Checks a small file, and returns its payload.
pub(crate) fn unwrap<'a>(name: &str, magic: &[u8; 4], bytes: &'a [u8]) -> Result<&'a [u8]> {
    let intact = || {
        let mut wrapping = bytes.get(..WRAPPING_BYTES)?;
        let checksum = wrapping.get_u32();
        wrapping = wrapping.strip_prefix(magic)?;
        let (version, _, length) = (wrapping.get_u16(), wrapping.get_u16(), wrapping.get_u32() as usize);
        let whole = bytes.get(..WRAPPING_BYTES + length)?;
        (crc32fast::hash(&whole[4..]) == checksum).then(|| (version, &whole[WRAPPING_BYTES..]))
    };
    match intact() {
        Some((FORMAT_VERSION, payload)) => Ok(payload),
        Some((version, _)) => {
            Err(LogError::Newer { file: name.into(), what: format!("format version {version}") })
        }
        None => Err(LogError::damaged(name, "it is cut short or fails its checksum")),
    }
}

/// Reads `N` big-endian numbers off the front of a payload.
pub(crate) fn take_numbers<const N: usize>(name: &str, payload: &mut &[u8]) -> Result<[u64; N]> {
    let mut numbers = payload.split_off(..8 * N).ok_or_else(|| LogError::damaged(name, "it is too short"))?;
    Ok(std::array::from_fn(|_| numbers.get_u64()))
}

pub(crate) fn numbers<const N: usize>(numbers: [u64; N]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_be_bytes()).collect()
}
