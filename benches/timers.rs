//! The built broker with its default settings: how late timers fire, and what five million pending ones cost.
//!
//! It writes 6.5 GB under `$TMPDIR`.

#[allow(dead_code)]
#[path = "../tests/broker/support/link.rs"]
mod link;
#[allow(dead_code)]
#[path = "../tests/broker/support/process.rs"]
mod process;

use std::time::Instant;

use kerolox::internals::runtime::Now;
use link::{Link, Request};
use process::Broker;

const TIMERS: usize = 5_000_000;
const IN_FLIGHT: usize = 2000;
const DAY_MS: u64 = 86_400_000;

fn main() {
    let directory = tempfile::tempdir().unwrap();
    let start = || Broker::start(directory.path(), &["--segment-size", "128MiB"]);
    let broker = start();
    let mut link = broker.connect();
    link.ok(&Request::topic("t", 8));
    report_lateness(&broker, "with none pending");

    let timer = |_| {
        Request::send("t", fastrand::u32(..8), vec![b'x'; 1024]).after_ms(fastrand::u64(DAY_MS..365 * DAY_MS))
    };
    let began = Instant::now();
    for _ in 0..TIMERS / IN_FLIGHT {
        link.write(&(0..IN_FLIGHT).map(|index| timer(index).encode()).collect::<Vec<_>>().concat());
        assert!((0..IN_FLIGHT).all(|_| link.read().unwrap().header.code == 0));
    }
    println!("set {TIMERS} timers of 1 KiB in {:.1?}; peak memory {}", began.elapsed(), peak_memory(&broker));

    drop(broker);
    let began = Instant::now();
    let broker = start();
    let pending = broker.connect().figure("timerCongestNum");
    println!(
        "serving {:.1?} after kill -9, with {pending} pending; peak memory {}",
        began.elapsed(),
        peak_memory(&broker)
    );
    report_lateness(&broker, "with those pending");
}

/// From a timer's due time until a held pull has it.
fn report_lateness(broker: &Broker, when: &str) {
    let mut link = broker.connect();
    let first = link.offset(kerolox::internals::wire::request::MAX_OFFSET, "t", 0);
    let late = (first..first + 200).map(|offset| {
        let due_ms = Now::read().wall_ms + fastrand::i64(20..60);
        link.ok(&Request::send("t", 0, "m").property("TIMER_DELIVER_MS", due_ms));
        link.ok(&Request::pull("t", 0, offset).held());
        Now::read().wall_ms - due_ms
    });
    let mut late: Vec<_> = late.collect();
    late.sort_unstable();
    println!("{when}, 200 timers arrived {} to {} ms late, median {}", late[0], late[199], late[100]);
}

fn peak_memory(broker: &Broker) -> String {
    let status = std::fs::read_to_string(format!("/proc/{}/status", broker.id())).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    format!("{} MiB", kib.unwrap() >> 10)
}
