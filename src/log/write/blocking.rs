//! Writes frames with blocking calls, for replicas, mending and repairs.

use crate::log::format::{Frame, files};
use crate::log::{Geometry, Segment};
use crate::runtime::{Disk, File, buffer, disk};

/// Writes frames in order, with one call for each unbroken run of them, and returns the files of those runs.
pub fn write_frames(
    disk: &dyn Disk,
    geometry: &Geometry,
    frames: &[Frame],
    mut file_of: impl FnMut(Segment) -> disk::Result<File>,
) -> disk::Result<Vec<File>> {
    let runs = frames.chunk_by(|a, b| {
        a.position() + a.bytes.len() == b.position()
            && geometry.segment(a.position()) == geometry.segment(b.position())
    });
    let write = |run: &[Frame]| {
        let mut bytes = buffer::aligned(run.iter().map(|frame| frame.bytes.len()).sum());
        run.iter().for_each(|frame| bytes.extend_from_slice(&frame.bytes));
        let segment = geometry.segment(run[0].position());
        let file = file_of(segment)?;
        disk.write(&file, segment.offset_of(run[0].position()), &bytes).map(|()| file)
    };
    runs.map(write).collect()
}

/// Writes and syncs frames of one segment, which may be missing or cut short.
pub fn overwrite(
    disk: &dyn Disk,
    geometry: &Geometry,
    segment: Segment,
    frames: &[Frame],
) -> disk::Result<()> {
    let file = files::open_whole_segment(disk, geometry, segment)?;
    write_frames(disk, geometry, frames, |_| Ok(file.clone()))?;
    disk.sync(&file)
}
