//! The file that makes a directory a log: `u64 log id | u64 segment size`.
//!
//! The other files say the same, so it is worked out from them if it is damaged.

use super::files::{self, IDENTITY};
use super::{Listing, Scanner, checkpoint, mark, random_id};
use crate::log::settings::SEGMENTS_PER_MEMORY;
use crate::log::{Geometry, LogError, Result, SEGMENT_BYTES_DEFAULT, Settings};
use crate::runtime::buffer::BLOCK_BYTES;
use crate::runtime::{Disk, disk};

const MAGIC: &[u8; 4] = b"KRXL";

/// Reads the log's geometry, or fixes that of a new log.
pub fn open(disk: &dyn Disk, listing: &Listing, settings: &Settings) -> Result<Geometry> {
    if listing.has_log() {
        let (geometry, fault) = read_or_infer(disk)?;
        geometry.check_fit(settings)?;
        if let Some(fault) = fault {
            write(disk, &geometry)?;
            disk.health().count_mended();
            tracing::warn!(%fault, "worked out the log's identity from its other files");
        }
        return Ok(geometry);
    }
    let default = SEGMENT_BYTES_DEFAULT.min(1 << (settings.memory_bytes / SEGMENTS_PER_MEMORY).ilog2());
    let geometry = Geometry { log_id: random_id(), segment_bytes: settings.segment_bytes.unwrap_or(default) };
    geometry.check_fit(settings)?;
    write(disk, &geometry)?;
    Ok(geometry)
}

pub fn read(disk: &dyn Disk) -> Result<Geometry> {
    let payload = files::load(disk, IDENTITY, MAGIC)?;
    let payload = payload
        .ok_or_else(|| LogError::damaged(IDENTITY, "it is missing from a directory that holds a log"))?;
    let [log_id, segment_bytes] = files::take_numbers(IDENTITY, &mut &payload[..])?;
    Ok(Geometry { log_id, segment_bytes: segment_bytes as usize })
}

/// Reads the geometry, or infers it from the other files. In that case it also returns what is wrong with the identity
/// file.
pub fn read_or_infer(disk: &dyn Disk) -> Result<(Geometry, Option<LogError>)> {
    match read(disk) {
        Ok(geometry) => Ok((geometry, None)),
        Err(fault) if fault.is_damage() => match infer(disk)? {
            Some(geometry) => Ok((geometry, Some(fault))),
            None => Err(fault),
        },
        Err(error) => Err(error),
    }
}

/// Takes the id from the mark or a checkpoint, and the size from the segments. A frame's checksum must confirm both.
fn infer(disk: &dyn Disk) -> Result<Option<Geometry>> {
    let Listing { segments, checkpoints, .. } = Listing::read(disk)?;
    let mut segment_bytes = 0;
    for &segment in &segments {
        segment_bytes = segment_bytes.max(disk.size(&disk.open(&files::segment(segment))?)? as usize);
    }
    let step = segments.windows(2).map(|pair| pair[1].0 - pair[0].0).min();
    let checkpoints = checkpoints.into_iter().map(|it| (files::checkpoint(it), checkpoint::MAGIC));
    for (name, magic) in [(files::MARK.to_owned(), mark::MAGIC)].into_iter().chain(checkpoints) {
        let Ok(Some(payload)) = files::load(disk, &name, magic) else { continue };
        let [log_id] = files::take_numbers(&name, &mut &payload[..])?;
        let geometry = Geometry { log_id, segment_bytes };
        if !geometry.is_sound() || step.is_some_and(|step| step != segment_bytes) {
            break;
        }
        let mut scanner = Scanner::tolerant(disk, geometry, BLOCK_BYTES);
        for segment in &segments {
            if scanner.header(segment.0)?.is_some() {
                return Ok(Some(geometry));
            }
        }
    }
    Ok(None)
}

pub fn write(disk: &dyn Disk, geometry: &Geometry) -> disk::Result<()> {
    files::store(disk, IDENTITY, MAGIC, &files::numbers([geometry.log_id, geometry.segment_bytes as u64]))
}
