//! A whole broker, given any bytes on a connection or in its files.

use std::time::Duration;

use kerolox::internals::log::{Builder, HEADER_BYTES, Header, Position, Stamp, files, record};
use kerolox::internals::runtime::{BLOCK_BYTES, Disk};

use crate::support::link::{Link, Request};
use crate::support::simulation::{SEGMENT_BYTES, Simulation};

const CHECKPOINT_MAGIC: &[u8; 4] = b"KRXC";
/// A checkpoint's log id, position and epoch.
const CHECKPOINT_HEAD_BYTES: usize = 24;

/// Whatever the requests did, the log opens again.
pub fn requests(input: &[u8]) {
    let simulation = Simulation::started(|_| {});
    let mut link = simulation.connect();
    link.ok(&Request::topic("t", 2));
    link.ok(&Request::send("t", 1, "first"));
    link.write(input);
    simulation.tick(Duration::from_millis(100), 300);
    simulation.tick(Duration::from_secs(10), 200);
    simulation.restart();
}

/// The first byte says where the rest goes. Records get right checksums, which a fuzzer would never find.
pub fn log_files(input: &[u8]) {
    let Some((&[mode, file, high, low], bytes)) = input.split_first_chunk() else { return };
    let simulation = with_history();
    let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
    let disk = simulation.disk();
    let records: Vec<u8> = record::iter(bytes, Position(0)).flat_map(|it| it.bytes).copied().collect();
    match mode % 3 {
        0 => {
            let names = disk.list().unwrap();
            disk.tamper(&names[usize::from(file) % names.len()], |content| {
                let at = usize::from(u16::from_be_bytes([high, low])).min(content.len());
                content.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old ^= new);
            });
        }
        1 if HEADER_BYTES + records.len() <= BLOCK_BYTES => {
            let position = log.durable.get();
            let stamp = Stamp { position, epoch: log.epoch(), durable: position };
            let (mut frame, segment) =
                (Builder::new(log.geometry, stamp, records.len()), log.geometry.segment(position));
            frame.push_all(&records);
            disk.write(&log.writable(segment), segment.offset_of(position), &frame.finish().bytes).unwrap();
        }
        _ => {
            let (name, payload) = checkpoint(&simulation);
            files::store(
                &disk,
                &name,
                CHECKPOINT_MAGIC,
                &[&payload[..CHECKPOINT_HEAD_BYTES], bytes].concat(),
            )
            .unwrap();
        }
    }
    simulation.kill();
    if simulation.start().is_ok() {
        let mut link = simulation.connect();
        for request in [Request::send("t", 1, "m"), Request::pull("t", 0, 0), Request::find("t", "k")] {
            link.write(&request.encode());
        }
        simulation.tick(Duration::from_secs(100), 500);
    }
}

pub fn log_file_seeds() -> Vec<Vec<u8>> {
    let simulation = with_history();
    let geometry = simulation.world().engine.as_ref().unwrap().shared.log.geometry;
    let disk = simulation.disk();
    let segment = disk.read(&disk.open(&simulation.files(".log")[0]).unwrap(), 0, SEGMENT_BYTES).unwrap();
    let frames = segment.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)).filter_map(|(block, at)| {
        let records =
            block[HEADER_BYTES..].get(..Header::decode(block, &geometry, Position(at))?.record_bytes)?;
        Some([&[1, 0, 0, 0], records].concat())
    });
    let state = [&[2, 0, 0, 0], &checkpoint(&simulation).1[CHECKPOINT_HEAD_BYTES..]].concat();
    frames.chain([state]).chain((0..8).map(|file| vec![0, file, 0, 20, 1])).collect()
}

/// A running broker at rest, with a checkpoint.
fn with_history() -> Simulation {
    let simulation = Simulation::started(|settings| settings.shards = 1);
    let mut link = simulation.connect();
    let requests = [
        Request::topic("t", 2),
        Request::ordered_topic("o", 2, 4),
        Request::heartbeat("c", "g", "t", |_| {}),
        Request::send("o", 0, "m").property("KEYS", "k"),
        Request::send("t", 0, "m").after_ms(50_000),
        Request::send("t", 0, "m").half(),
        Request::commit("t", 0, 0),
        Request::resize("t", 3),
    ];
    requests.iter().for_each(|request| _ = link.ok(request));
    (0..3).for_each(|_| _ = link.ok(&Request::send("t", 0, vec![1; 20_000]).property("KEYS", "k")));
    simulation.tick(Duration::from_secs(2), 300);
    simulation
}

fn checkpoint(simulation: &Simulation) -> (String, Vec<u8>) {
    let name = simulation.files(".checkpoint").pop().expect("a checkpoint");
    let payload = files::load(&simulation.disk(), &name, CHECKPOINT_MAGIC).unwrap().unwrap();
    (name, payload.to_vec())
}
