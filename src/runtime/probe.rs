//! Measures the file system under a data directory for `kerolox doctor`, and leaves no file behind.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::buffer::{self, BLOCK_BYTES};
use super::direct;

const SYNCS_MAX: usize = 200;
const SYNCING_MAX: Duration = Duration::from_secs(2);

/// A temporary file for timing syncs. Its name is removed at once, so it disappears when it is closed.
pub struct Scratch {
    file: fs::File,
    pub is_direct: bool,
}

impl Scratch {
    pub fn create(directory: &Path) -> io::Result<Scratch> {
        let path = directory.join(format!("kerolox-doctor-{:016x}", fastrand::u64(..)));
        let file = OpenOptions::new().write(true).create_new(true).open(&path)?;
        fs::remove_file(&path)?;
        let is_direct = direct::try_enable(&file)?;
        Ok(Scratch { file, is_direct })
    }

    /// Times what a lone send waits for: a block written over old space, and a sync. The result is sorted, and never
    /// empty.
    pub fn time_syncs(&self) -> io::Result<Vec<Duration>> {
        let mut blocks = buffer::zeroed(SYNCS_MAX * BLOCK_BYTES);
        self.file.write_all_at(&blocks, 0)?;
        self.file.sync_all()?;
        // Some virtual disks take a short cut for zeros.
        fastrand::fill(&mut blocks);
        let (began, mut times) = (Instant::now(), Vec::new());
        for (number, block) in blocks.chunks(BLOCK_BYTES).enumerate() {
            let start = Instant::now();
            self.file.write_all_at(block, (number * BLOCK_BYTES) as u64)?;
            self.file.sync_data()?;
            times.push(start.elapsed());
            if began.elapsed() > SYNCING_MAX {
                break;
            }
        }
        times.sort_unstable();
        Ok(times)
    }
}

/// The file system that holds a directory.
pub struct Volume {
    /// The space that a user other than root may use. `None` where the file system reports no size.
    pub free_bytes: Option<u64>,
    pub medium: Medium,
}

/// Where a file system keeps its data, which decides whether the data outlives a reboot or a container.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Disk,
    Memory,
    /// A container's own layer, which goes with the container.
    Overlay,
}

impl Volume {
    pub fn of(directory: &Path) -> io::Result<Volume> {
        let stats = rustix::fs::statvfs(directory)?;
        // The numbers are those of statfs(2) for tmpfs, ramfs and overlayfs.
        let medium = match rustix::fs::statfs(directory)?.f_type as u32 {
            0x0102_1994 | 0x8584_58F6 => Medium::Memory,
            0x794C_7630 => Medium::Overlay,
            _ => Medium::Disk,
        };
        let free_bytes = (stats.f_blocks > 0).then(|| stats.f_bavail.saturating_mul(stats.f_frsize));
        Ok(Volume { free_bytes, medium })
    }
}
