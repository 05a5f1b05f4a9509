//! `kill -9` under load, with the shard count changing from one start to the next.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::support::history::{History, body};
use crate::support::link::{Link, Request, number};
use crate::support::process::{Broker, Socket, eventually};

const ROUNDS: u64 = 50;
const QUEUES: u32 = 4;
const IN_FLIGHT: usize = 64;

/// Sends until the connection closes.
fn produce(mut socket: Socket, connection: u64, history: &Mutex<History>) {
    let (mut rng, mut asked) = (fastrand::Rng::with_seed(connection), HashMap::new());
    loop {
        while asked.len() < IN_FLIGHT {
            let id = history.lock().unwrap().begin_send(connection);
            let len = if rng.u8(..) == 0 { rng.usize(..300_000) } else { rng.usize(..2000) };
            socket.write(&Request::send("t", rng.u32(..QUEUES), body(id, len)).numbered(id as i32).encode());
            asked.insert(id as i32, id);
        }
        let Some(answer) = socket.read() else { return };
        assert_eq!(answer.header.code, 0, "{}", answer.header.remark);
        history.lock().unwrap().handle_send_answer(
            "t",
            &[asked.remove(&answer.header.opaque).unwrap()],
            &answer,
        );
    }
}

/// Follows a queue until the connection closes.
fn consume(mut socket: Socket, queue: u32, mut offset: u64, history: &Mutex<History>) {
    loop {
        socket.write(&Request::pull("t", queue, offset).held().encode());
        let Some(answer) = socket.read() else { return };
        history.lock().unwrap().handle_pull_answer(&("t".into(), queue), &answer);
        offset = number(&answer, "nextBeginOffset");
    }
}

/// Checks each queue from its offset in `checked` on, and moves that to its end.
fn check(broker: &Broker, history: &Mutex<History>, checked: &mut [u64; QUEUES as usize]) {
    let mut history = history.lock().unwrap();
    for (queue, from) in (0..).zip(checked) {
        let held = broker.connect().drain("t", queue, *from);
        history.check_queue(&("t".into(), queue), *from, &held, |_| false);
        *from += held.len() as u64;
    }
    assert_eq!(history.violations, []);
}

#[test]
fn fifty_kills_under_load_lose_nothing_and_give_no_offset_two_values() {
    let (directory, history) = (tempfile::tempdir().unwrap(), &Mutex::new(History::default()));
    let (mut rng, mut checked) = (fastrand::Rng::with_seed(1), [0; QUEUES as usize]);
    for round in 0..ROUNDS {
        let broker = Broker::start(
            directory.path(),
            &["--shards", &(1 + round % 3).to_string(), "--memory", "128MiB"],
        );
        broker.connect().ok(&Request::topic("t", QUEUES));
        check(&broker, history, &mut checked);
        let target = history.lock().unwrap().acknowledged + rng.u64(1..3000);
        std::thread::scope(|scope| {
            for connection in 3 * round..3 * round + 3 {
                let socket = broker.connect();
                scope.spawn(move || produce(socket, connection, history));
            }
            let (socket, queue) = (broker.connect(), rng.u32(..QUEUES));
            scope.spawn(move || consume(socket, queue, checked[queue as usize], history));
            eventually("the load is under way", || history.lock().unwrap().acknowledged >= target);
            drop(broker);
        });
    }
    check(&Broker::start(directory.path(), &[]), history, &mut [0; QUEUES as usize]);
    println!("{} messages were acknowledged", history.lock().unwrap().acknowledged);
}
