//! The real disk: a locked directory, direct IO and io_uring.

use std::collections::VecDeque;
use std::fs::{self, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use io_uring::{IoUring, opcode, types};
use rustix::fs::{Advice, FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::buffer;
use super::disk::{Completion, Disk, DiskError, File, Handle, Op, RING_DEPTH, Result, Ring};
use super::doorbell::Doorbell;
use super::health::Health;

pub(super) const LOCK_FILE: &str = "lock";
/// The best-effort class at its lowest level.
const READ_PRIORITY: u16 = (2 << 13) | 7;

pub struct UringDisk {
    path: PathBuf,
    /// Locked for as long as this process uses the directory.
    directory: fs::File,
    /// Locked too, and registered with every ring. The kernel finishes a killed broker's writes after the
    /// process has gone, and only then lets go of this file, so no such write can land on a successor's.
    stragglers: fs::File,
    direct: bool,
    health: Health,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the data directory {0} is in use by another broker: stop that one, or choose another --data-dir"
    )]
    InUse(PathBuf),
    #[error(
        "cannot write to the data directory {0}: {1}; give this user access, or choose another --data-dir"
    )]
    Unwritable(PathBuf, io::Error),
}

impl UringDisk {
    /// Creates the directory if need be, and locks it.
    pub fn open(path: &Path) -> std::result::Result<UringDisk, OpenError> {
        let unwritable = |cause| OpenError::Unwritable(path.to_owned(), cause);
        create_directories(path).map_err(unwritable)?;
        let directory = fs::File::open(path).map_err(unwritable)?;
        match directory.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(OpenError::InUse(path.to_owned())),
            Err(TryLockError::Error(cause)) => return Err(unwritable(cause)),
        }
        let lock_path = path.join(LOCK_FILE);
        let stragglers = OpenOptions::new().append(true).create(true).open(&lock_path).map_err(unwritable)?;
        stragglers.lock().map_err(unwritable)?;
        let direct = match OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(&lock_path) {
            Ok(_) => true,
            Err(cause) if cause.kind() == ErrorKind::InvalidInput => false,
            Err(cause) => return Err(unwritable(cause)),
        };
        Ok(UringDisk { path: path.to_owned(), directory, stragglers, direct, health: Health::default() })
    }

    /// False where the file system refuses `O_DIRECT`. Writes are then buffered, and synced just the same.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    fn open_file(&self, name: &str, create: bool) -> Result<File> {
        OpenOptions::new()
            .read(true)
            .write(true)
            .create(create)
            .truncate(create)
            .custom_flags(if self.direct { libc::O_DIRECT } else { 0 })
            .open(self.path.join(name))
            .map(|file| File::new(name, Handle::Os(file)))
            .map_err(|cause| DiskError::new(if create { "create" } else { "open" }, name, cause))
    }

    fn directory_error(&self, verb: &'static str, cause: impl Into<io::Error>) -> DiskError {
        DiskError::new(verb, &self.path.to_string_lossy(), cause)
    }
}

/// Like `create_dir_all`, but each new name survives a power cut.
fn create_directories(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(&path)?;
    missing.iter().filter_map(|new| new.parent()).try_for_each(|parent| fs::File::open(parent)?.sync_all())
}

pub(super) fn os(file: &File) -> &fs::File {
    match file.handle() {
        Handle::Os(file) => file,
        Handle::Twin(_) => panic!("{} was opened on another disk", file.name()),
    }
}

impl Disk for UringDisk {
    fn list(&self) -> Result<Vec<String>> {
        fs::read_dir(&self.path)
            .and_then(|entries| entries.map(|e| Ok(e?.file_name().to_string_lossy().into_owned())).collect())
            .map_err(|cause| self.directory_error("list", cause))
    }

    fn open(&self, name: &str) -> Result<File> {
        let file = self.open_file(name, false)?;
        if !self.direct {
            // A failed sync leaves pages clean that the disk never got, and recovery must not believe them.
            rustix::fs::fadvise(os(&file), 0, None, Advice::DontNeed)
                .map_err(|e| DiskError::new("open", name, e))?;
        }
        Ok(file)
    }

    fn create(&self, name: &str) -> Result<File> {
        self.open_file(name, true)
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        fs::rename(self.path.join(from), self.path.join(to)).map_err(|e| DiskError::new("rename", from, e))
    }

    fn remove(&self, name: &str) -> Result<()> {
        fs::remove_file(self.path.join(name)).map_err(|cause| DiskError::new("remove", name, cause))
    }

    fn sync_names(&self) -> Result<()> {
        self.directory.sync_all().map_err(|cause| self.directory_error("sync", cause))
    }

    fn free_bytes(&self) -> Result<u64> {
        let stats = rustix::fs::fstatvfs(&self.directory).map_err(|e| self.directory_error("measure", e))?;
        // Some file systems in memory report no size at all.
        Ok(if stats.f_blocks == 0 { u64::MAX } else { stats.f_bavail.saturating_mul(stats.f_frsize) })
    }

    fn total_bytes(&self) -> Result<u64> {
        let stats = rustix::fs::fstatvfs(&self.directory).map_err(|e| self.directory_error("measure", e))?;
        // As `df` has it: without the blocks that only root may use.
        let blocks = stats.f_blocks.saturating_sub(stats.f_bfree) + stats.f_bavail;
        Ok(if stats.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(stats.f_frsize) })
    }

    fn health(&self) -> &Health {
        &self.health
    }

    fn size(&self, file: &File) -> Result<u64> {
        os(file).metadata().map(|meta| meta.len()).map_err(|e| DiskError::new("measure", file.name(), e))
    }

    fn allocate(&self, file: &File, len: u64) -> Result<()> {
        match rustix::fs::fallocate(os(file), FallocateFlags::empty(), 0, len) {
            Err(Errno::OPNOTSUPP) => {
                // Where space cannot be promised, only writing takes it.
                let zeros = buffer::zeroed(1 << 20);
                (self.size(file)?.next_multiple_of(buffer::BLOCK_BYTES as u64)..len)
                    .step_by(zeros.len())
                    .try_for_each(|at| self.write(file, at, &zeros[..zeros.len().min((len - at) as usize)]))
            }
            result => result.map_err(|cause| DiskError::new("allocate", file.name(), cause)),
        }
    }

    fn truncate(&self, file: &File, len: u64) -> Result<()> {
        os(file).set_len(len).map_err(|cause| DiskError::new("truncate", file.name(), cause))
    }

    fn first_unwritten(&self, file: &File, at: u64) -> Result<u64> {
        rustix::fs::seek(os(file), SeekFrom::Hole(at)).map_err(|e| DiskError::new("inspect", file.name(), e))
    }

    fn read(&self, file: &File, at: u64, len: usize) -> Result<Bytes> {
        let mut data = buffer::zeroed(len);
        os(file).read_exact_at(&mut data, at).map_err(|cause| DiskError::new("read", file.name(), cause))?;
        Ok(data.freeze())
    }

    fn write(&self, file: &File, at: u64, data: &[u8]) -> Result<()> {
        os(file).write_all_at(data, at).map_err(|cause| DiskError::new("write", file.name(), cause))
    }

    fn sync(&self, file: &File) -> Result<()> {
        os(file).sync_data().map_err(|cause| DiskError::new("sync", file.name(), cause))
    }

    fn ring(&self, doorbell: &Arc<Doorbell>) -> Result<Box<dyn Ring>> {
        let set_up = || {
            let ring = IoUring::new(RING_DEPTH as u32)?;
            ring.submitter().register_eventfd(doorbell.as_fd().as_raw_fd())?;
            ring.submitter().register_files(&[self.stragglers.as_raw_fd()])?;
            Ok(ring)
        };
        let ring = set_up().map_err(|cause: io::Error| self.directory_error("set up io_uring for", cause))?;
        Ok(Box::new(UringRing {
            ring,
            slots: Vec::new(),
            done_in_place: VecDeque::new(),
            doorbell: doorbell.clone(),
        }))
    }
}

struct UringRing {
    ring: IoUring,
    /// Operations in flight, by the `user_data` of their entries.
    slots: Vec<Option<InFlight>>,
    done_in_place: VecDeque<Completion>,
    doorbell: Arc<Doorbell>,
}

struct InFlight {
    ticket: u64,
    file: File,
    op: Op,
    /// Bytes transferred so far. A short transfer carries on from here.
    done: usize,
    /// Where a read lands.
    sink: BytesMut,
}

impl UringRing {
    fn start(&mut self, mut flight: InFlight) {
        let fd = types::Fd(os(&flight.file).as_raw_fd());
        let done = flight.done;
        let entry = match &flight.op {
            Op::Read { at, len } => {
                let spare = &mut flight.sink.spare_capacity_mut()[done..*len];
                opcode::Read::new(fd, spare.as_mut_ptr().cast(), spare.len() as u32)
                    .offset(at + done as u64)
                    .ioprio(READ_PRIORITY)
                    .build()
            }
            Op::Write { at, data } => {
                opcode::Write::new(fd, data[done..].as_ptr(), (data.len() - done) as u32)
                    .offset(at + done as u64)
                    .build()
            }
            Op::Sync => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[slot] = Some(flight);
        // SAFETY: the entry points at heap memory and a descriptor that `slots[slot]` owns. The slot is emptied
        // only when the entry's completion has arrived, and `drop` waits for that or leaks it.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) };
        pushed.expect("callers keep at most RING_DEPTH operations in flight");
        self.enter();
    }

    /// Hands queued entries to the kernel. If it has no room just now, the owner is woken to try again.
    fn enter(&mut self) {
        if self.ring.submit().is_err() || !self.ring.submission().is_empty() {
            self.doorbell.ring();
        }
    }
}

impl Ring for UringRing {
    fn submit(&mut self, ticket: u64, file: &File, op: Op) {
        let sink = if let Op::Read { len, .. } = op { buffer::aligned(len) } else { BytesMut::new() };
        self.start(InFlight { ticket, file: file.clone(), op, done: 0, sink });
    }

    /// A ring hands every sync, and the end of a write, to a kernel thread, which costs more wake-ups.
    fn submit_in_place(&mut self, ticket: u64, file: &File, op: Op) {
        let result = match &op {
            Op::Read { .. } => return self.submit(ticket, file, op),
            Op::Write { at, data } => os(file).write_all_at(data, *at),
            Op::Sync => os(file).sync_data(),
        };
        let result = result.map_err(|cause| DiskError::new(op.verb(), file.name(), cause));
        self.done_in_place.push_back(Completion { ticket, result: result.map(|()| Bytes::new()) });
    }

    fn poll_completion(&mut self) -> Option<Completion> {
        if let Some(completion) = self.done_in_place.pop_front() {
            return Some(completion);
        }
        if !self.ring.submission().is_empty() {
            self.enter();
        }
        loop {
            let entry = self.ring.completion().next()?;
            let mut flight = self.slots[entry.user_data() as usize].take().expect("one completion per entry");
            let wanted = match &flight.op {
                Op::Read { len, .. } => *len,
                Op::Write { data, .. } => data.len(),
                Op::Sync => 0,
            };
            let outcome = match usize::try_from(entry.result()) {
                Err(_) => Err(io::Error::from_raw_os_error(-entry.result())),
                Ok(count) if flight.done + count == wanted => Ok(()),
                Ok(count) if count == 0 || !count.is_multiple_of(512) => Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => {
                    flight.done += count;
                    self.start(flight);
                    continue;
                }
            };
            if let (Ok(()), Op::Read { len, .. }) = (&outcome, &flight.op) {
                // SAFETY: `sink` has room for `len` bytes, and the kernel has reported filling all of them.
                unsafe { flight.sink.set_len(*len) };
            }
            let result = match outcome {
                Ok(()) => Ok(flight.sink.freeze()),
                Err(cause) => Err(DiskError::new(flight.op.verb(), flight.file.name(), cause)),
            };
            return Some(Completion { ticket: flight.ticket, result });
        }
    }
}

impl Drop for UringRing {
    fn drop(&mut self) {
        while self.slots.iter().any(Option::is_some) {
            if self.ring.submit_and_wait(1).is_err_and(|error| error.kind() != ErrorKind::Interrupted) {
                // The kernel may still use the buffers.
                std::mem::forget(std::mem::take(&mut self.slots));
            }
            while !self.slots.is_empty() && self.poll_completion().is_some() {}
        }
    }
}
