//! The three hot paths that need no disk: the codec, sealing a frame, and finding an offset in the index.

#[allow(dead_code, reason = "the benchmark injects no faults")]
#[path = "../tests/broker/support/faulty_disk.rs"]
mod faulty_disk;
#[allow(dead_code)]
#[path = "../tests/broker/support/trace.rs"]
mod trace;

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use faulty_disk::FaultyDisk;
use kerolox::internals::log::{
    Builder, CacheBudget, Entry, Geometry, LogReader, Position, QueueKey, Runs, Segment, Settings, Stamp,
    Tail, TopicId, files, index, record, recovery,
};
use kerolox::internals::message::{self, Draft, Place, SendRequest};
use kerolox::internals::model::QueueOffset;
use kerolox::internals::runtime::{Disk, Doorbell};
use kerolox::internals::state::State;
use kerolox::internals::wire::{Command, Header, Prefix, Receipt};

const BODY: &[u8] = &[b'x'; 1024];
const ID: &str = "7F00000100002A9F0000000000001040";

fn draft() -> Draft<'static> {
    Draft {
        topic: "orders",
        user_flag: 0,
        system_flag: 0,
        born_ms: 1,
        born_host: ([127, 0, 0, 1], 1).into(),
        reconsume_times: 0,
        prepared_offset: 0,
        body: BODY,
        properties: b"UNIQ_KEY\x017F00000100002A9F0000000000001040\x02WAIT\x01true\x02TAGS\x01a\x02",
    }
}

fn codec(criterion: &mut Criterion) {
    let (mut frame, mut header, mut out) = (Vec::new(), Header::default(), Vec::new());
    // The fields that a Java producer sends.
    Command::request(&mut frame, 310, 1)
        .text("a", "kerolox-cli")
        .text("b", "orders")
        .text("c", "TBW102")
        .number("d", 4)
        .number("e", 3)
        .number("f", 0)
        .number("g", 1)
        .number("h", 0)
        .text("i", str::from_utf8(draft().properties).unwrap())
        .number("j", 0)
        .text("k", "false")
        .text("m", "false")
        .text("n", "broker-a")
        .body(BODY);
    criterion.bench_function("codec/decode a send", |bencher| {
        bencher.iter(|| {
            let prefix = Prefix::decode(black_box(&frame)).unwrap().unwrap();
            header.decode(prefix, &frame).unwrap();
            SendRequest::decode(&header, &frame[prefix.header_end..]).unwrap().queue_id
        });
    });
    criterion.bench_function("codec/encode a 1 KiB message", |bencher| {
        bencher.iter(|| {
            out.clear();
            black_box(draft()).encode(&mut out);
        });
    });
    let store_host = draft().born_host;
    let receipt = Receipt {
        recall_handle: None,
        store_host,
        queue_id: 3,
        queue_offset: 9,
        physical_offsets: &[4096],
        unique_key: Some(ID),
    };
    criterion.bench_function("codec/encode a receipt", |bencher| {
        bencher.iter(|| {
            out.clear();
            black_box(&receipt).encode(1, &mut out);
        });
    });
}

fn sealing(criterion: &mut Criterion) {
    let mut record = Vec::new();
    record::build(&mut record, record::KIND_MESSAGE, TopicId(1), |out| draft().encode(out));
    let geometry = Geometry { log_id: 1, segment_bytes: 128 << 20 };
    let stamp = Stamp { position: Position(0), epoch: 1, durable: Position(0) };
    let mut group = criterion.benchmark_group("seal");
    for count in [1, 256] {
        group.throughput(Throughput::Elements(count)).bench_function(format!("{count} x 1 KiB"), |bencher| {
            bencher.iter(|| {
                let mut frame = Builder::new(geometry, stamp, count as usize * record.len());
                for queue_offset in (0..count).map(QueueOffset) {
                    frame.push(&record, |payload, at| {
                        message::place(
                            payload,
                            Place { queue_id: 0, queue_offset, physical_offset: at.0, store_ms: 1 },
                        );
                    });
                }
                frame.finish()
            });
        });
    }
}

/// 32 entries from a random place in 1,000 queues over 16 segments, with every page cached.
fn index_lookup(criterion: &mut Criterion) {
    const QUEUES: u32 = 1000;
    const PER_SEGMENT: u64 = 64;
    let disk = FaultyDisk::new(0);
    let settings = Settings {
        segment_bytes: Some(1 << 20),
        memory_bytes: 1 << 30,
        retention: Duration::MAX,
        retention_bytes: None,
    };
    let log = recovery::open(
        Arc::new(disk.clone()),
        settings,
        recovery::Role::Standalone,
        &mut State::default(),
        Instant::now(),
    )
    .unwrap()
    .log;
    let key = |queue| QueueKey { topic: TopicId(1), queue };
    let mut tail = Tail::default();
    for segment in (0..16).map(|number| Segment(Position(number << 20))) {
        (0..PER_SEGMENT)
            .for_each(|_| tail.push(Entry { position: segment.0, len: 1, tag_hash: 0, store_ms: 0 }));
        let mut runs = Runs::default();
        (0..QUEUES).for_each(|queue| runs.push(key(queue), &tail, segment));
        let bytes = index::file::encode(&log.geometry, segment, &[runs]);
        disk.write(&disk.create(&files::index(segment)).unwrap(), 0, &bytes).unwrap();
        log.indexed.raise(log.geometry.segment_end(segment.0));
    }
    let budget = CacheBudget { tail_bytes: 0, backlog_bytes: 1 << 20, index_bytes: 64 << 20 };
    let bell = Doorbell::new().unwrap();
    let mut reader = LogReader::new(log, disk.ring(&bell).unwrap(), bell.into(), budget);
    let (mut rng, mut entries) = (fastrand::Rng::with_seed(0), Vec::new());
    for (name, tail) in [("index/in files", &Tail::at(tail.end())), ("index/in memory", &tail)] {
        criterion.bench_function(name, |bencher| {
            bencher.iter(|| {
                let (key, offset) = (key(rng.u32(..QUEUES)), QueueOffset(rng.u64(..tail.end().0 - 32)));
                while reader.locate(key, tail, offset..offset + 32, &mut entries).is_err()
                    || entries.len() < 32
                {
                    reader.poll();
                }
            });
        });
    }
}

criterion_group!(benches, codec, sealing, index_lookup);
criterion_main!(benches);
