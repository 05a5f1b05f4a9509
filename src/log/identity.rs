//! The file that makes a directory a log: `u64 log id | u64 segment size`.

use super::files::{self, IDENTITY, Listing};
use super::{Geometry, LogError, Settings, random_id};
use crate::runtime::disk::Disk;

const MAGIC: &[u8; 4] = b"KRXL";
const SEGMENT_BYTES_DEFAULT: usize = 128 << 20;
/// The index of the segments that are not archived yet lives in memory.
const SEGMENTS_PER_MEMORY: usize = 4;

/// Reads the log's geometry, or fixes that of a new log.
pub(super) fn open(disk: &dyn Disk, listing: &Listing, settings: &Settings) -> Result<Geometry, LogError> {
    let segment_bytes_max = settings.memory_bytes / SEGMENTS_PER_MEMORY;
    let geometry = if listing.has_identity {
        let bytes = files::read_all(disk, IDENTITY)?;
        let [log_id, segment_bytes] =
            files::take_numbers(IDENTITY, &mut files::unwrap(IDENTITY, MAGIC, &bytes)?)?;
        Geometry { log_id, segment_bytes: segment_bytes as usize }
    } else if listing.segments.is_empty() && listing.checkpoints.is_empty() {
        let default = SEGMENT_BYTES_DEFAULT.min(1 << segment_bytes_max.ilog2());
        Geometry { log_id: random_id(), segment_bytes: settings.segment_bytes.unwrap_or(default) }
    } else {
        return Err(LogError::damaged(IDENTITY, "it is missing from a directory that holds a log"));
    };

    let segment_mib = geometry.segment_bytes >> 20;
    if settings.segment_bytes.is_some_and(|wanted| wanted != geometry.segment_bytes) {
        return Err(LogError::Unfit(format!(
            "this log's segment size is fixed at {segment_mib}MiB: drop --segment-size, or use a new --data-dir"
        )));
    }
    if geometry.segment_bytes > segment_bytes_max {
        let needed_mib = segment_mib * SEGMENTS_PER_MEMORY;
        return Err(LogError::Unfit(format!(
            "segments of {segment_mib}MiB need --memory {needed_mib}MiB or more"
        )));
    }
    if !listing.has_identity {
        let payload = files::numbers([geometry.log_id, geometry.segment_bytes as u64]);
        files::publish_bytes(disk, IDENTITY, &files::wrap(MAGIC, &[&payload]))?;
    }
    Ok(geometry)
}
