//! The file that makes a directory a log: `u64 log id | u64 segment size`.

use super::files::{self, IDENTITY, Listing};
use super::{Geometry, LogError, Settings, random_id};
use crate::runtime::disk::{self, Disk};

const MAGIC: &[u8; 4] = b"KRXL";
pub const SEGMENT_BYTES_DEFAULT: usize = 128 << 20;
/// The index of the segments that are not archived yet lives in memory.
const SEGMENTS_PER_MEMORY: usize = 4;

/// Reads the log's geometry, or fixes that of a new log.
pub(super) fn open(disk: &dyn Disk, listing: &Listing, settings: &Settings) -> Result<Geometry, LogError> {
    if listing.has_identity || !listing.segments.is_empty() || !listing.checkpoints.is_empty() {
        let geometry = read(disk)?;
        return geometry.check_fit(settings).map(|()| geometry);
    }
    let default = SEGMENT_BYTES_DEFAULT.min(1 << (settings.memory_bytes / SEGMENTS_PER_MEMORY).ilog2());
    let geometry = Geometry { log_id: random_id(), segment_bytes: settings.segment_bytes.unwrap_or(default) };
    geometry.check_fit(settings)?;
    write(disk, &geometry)?;
    Ok(geometry)
}

pub(super) fn read(disk: &dyn Disk) -> Result<Geometry, LogError> {
    let payload = files::load(disk, IDENTITY, MAGIC)?;
    let payload = payload
        .ok_or_else(|| LogError::damaged(IDENTITY, "it is missing from a directory that holds a log"))?;
    let [log_id, segment_bytes] = files::take_numbers(IDENTITY, &mut &payload[..])?;
    Ok(Geometry { log_id, segment_bytes: segment_bytes as usize })
}

pub(super) fn write(disk: &dyn Disk, geometry: &Geometry) -> disk::Result<()> {
    files::store(disk, IDENTITY, MAGIC, &files::numbers([geometry.log_id, geometry.segment_bytes as u64]))
}

impl Geometry {
    /// Whether a broker with these settings can use a log of this shape.
    pub fn check_fit(&self, settings: &Settings) -> Result<(), LogError> {
        let segment_mib = self.segment_bytes >> 20;
        if settings.segment_bytes.is_some_and(|wanted| wanted != self.segment_bytes) {
            let remedy = "drop --segment-size, or use a new --data-dir";
            return Err(LogError::Unfit(format!(
                "this log's segment size is fixed at {segment_mib}MiB: {remedy}"
            )));
        } else if self.segment_bytes > settings.memory_bytes / SEGMENTS_PER_MEMORY {
            let needed_mib = segment_mib * SEGMENTS_PER_MEMORY;
            return Err(LogError::Unfit(format!(
                "segments of {segment_mib}MiB need --memory {needed_mib}MiB or more"
            )));
        }
        Ok(())
    }
}
