//! The producer against a scripted server, for the answers and the races that no real broker gives on demand.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use super::{Message, Producer};
use crate::client::ErrorKind;
use crate::message::SendRequest;
use crate::wire::{Command, Header, Prefix, request};

const SENDS_MAX: usize = 6;
const BYTES_MAX: usize = 8000;
const SEND_TIMEOUT: Duration = Duration::from_millis(60);
/// With one resend.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(30);

/// What the scripted server does with one send.
#[derive(Clone, Copy)]
enum Fate {
    Answer(i32, Duration),
    Silence,
    HangUp,
}

/// What the server does with each send, which it knows by its `number` property, and what it has seen.
#[derive(Default)]
struct Script {
    fates: HashMap<u64, Fate>,
    /// Until when a send cannot have timed out.
    alive_until: HashMap<u64, Instant>,
    /// The bytes of each send that has arrived and is not answered, by connection and number.
    unanswered: HashMap<(u64, u64), usize>,
    arrivals: usize,
    late_answers: usize,
    /// The most sends, and the most bytes, that were certainly in flight at one time.
    peak: (usize, usize),
}

impl Script {
    /// A send that is unanswered and cannot have timed out must hold its permit, however slow the machine is.
    fn arrive(&mut self, key: (u64, u64), bytes: usize) -> Fate {
        self.arrivals += 1;
        self.unanswered.insert(key, bytes);
        let now = Instant::now();
        let is_alive = |number| self.alive_until.get(number).is_some_and(|until| now < *until);
        let alive = self.unanswered.iter().filter(|((_, number), _)| is_alive(number));
        let (sends, bytes) = alive.fold((0, 0), |(sends, sum), (_, bytes)| (sends + 1, sum + bytes));
        self.peak = (self.peak.0.max(sends), self.peak.1.max(bytes));
        self.fates[&key.1]
    }
}

/// A name server and a broker in one. It ends with the test's runtime.
async fn serve() -> (String, Arc<Mutex<Script>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, script) = (listener.local_addr().unwrap().to_string(), Arc::<Mutex<Script>>::default());
    let shared = script.clone();
    tokio::spawn(async move {
        for connection in 0.. {
            tokio::spawn(converse(listener.accept().await.unwrap().0, connection, shared.clone()));
        }
    });
    (address, script)
}

async fn converse(stream: TcpStream, connection: u64, script: Arc<Mutex<Script>>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let route = json!({
        "brokerDatas": [{ "brokerAddrs": { "0": stream.local_addr()? }, "brokerName": "b", "cluster": "c" }],
        "queueDatas": [{ "brokerName": "b", "perm": 6, "readQueueNums": 1, "writeQueueNums": 1 }],
    });
    let ((mut reader, mut writer), (answers, mut due)) = (stream.into_split(), mpsc::channel::<Vec<u8>>(64));
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        while let Some(frame) = due.recv().await
            && writer.write_all(&frame).await.is_ok()
        {}
    });
    loop {
        let mut frame = reader.read_u32().await?.to_be_bytes().to_vec();
        frame.resize(4 + u32::from_be_bytes(frame[..].try_into().unwrap()) as usize, 0);
        reader.read_exact(&mut frame[4..]).await?;
        let (prefix, mut header, mut answer) =
            (Prefix::decode(&frame).unwrap().unwrap(), Header::default(), Vec::new());
        header.decode(prefix, &frame).unwrap();
        if header.code == request::ROUTE {
            Command::response(&mut answer, 0, header.opaque).json(&route);
            let _ = answers.send(answer).await;
            continue;
        }
        let item = SendRequest::decode(&header, &frame[prefix.header_end..]).unwrap().single;
        let number = crate::message::properties::get(item.properties, b"number").unwrap();
        let key = (connection, str::from_utf8(number).unwrap().parse().unwrap());
        let fate = script.lock().unwrap().arrive(key, item.body.len() + item.properties.len());
        match fate {
            Fate::Silence => {}
            Fate::HangUp => {
                script.lock().unwrap().unanswered.retain(|(of, _), _| *of != connection);
                return Ok(());
            }
            Fate::Answer(code, delay) => {
                Command::response(&mut answer, code, header.opaque)
                    .number("queueId", 0)
                    .number("queueOffset", key.1)
                    .finish();
                let (answers, script) = (answers.clone(), script.clone());
                tasks.spawn(async move {
                    sleep(delay).await;
                    script.lock().unwrap().unanswered.remove(&key);
                    script.lock().unwrap().late_answers += usize::from(delay > ATTEMPT_TIMEOUT);
                    let _ = answers.send(answer).await;
                });
            }
        }
    }
}

fn numbered(script: &Mutex<Script>, fate: Fate, bytes: usize) -> (u64, Message) {
    let mut script = script.lock().unwrap();
    let number = script.fates.len() as u64;
    script.fates.insert(number, fate);
    (number, Message::new("t", vec![0; bytes]).property("number", number.to_string()))
}

async fn until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        sleep(Duration::from_millis(2)).await;
    }
}

/// One caller's sends. `None` stands for a cancelled one.
async fn race(
    producer: Producer,
    script: Arc<Mutex<Script>>,
    seed: u64,
) -> Vec<Option<Result<(), ErrorKind>>> {
    let (mut random, mut outcomes) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..12 {
        let delay = Duration::from_millis(random.u64(0..8));
        let fate = match random.u8(0..30) {
            0 => Fate::HangUp,
            1 => Fate::Silence,
            // About when the attempt times out, or well after.
            2..6 => Fate::Answer(0, ATTEMPT_TIMEOUT - Duration::from_millis(2) + delay * random.u32(1..4)),
            6..12 => Fate::Answer(random.choice([1, 10, 13, 14]).unwrap(), delay),
            _ => Fate::Answer(0, delay),
        };
        let bytes = if random.bool() { 1 } else { random.usize(1..BYTES_MAX / 2) };
        let patience = Duration::from_millis(if random.u8(0..3) == 0 { random.u64(0..6) } else { 60_000 });
        let (number, message) = numbered(&script, fate, bytes);
        script.lock().unwrap().alive_until.insert(number, Instant::now() + ATTEMPT_TIMEOUT);
        outcomes.push(timeout(patience, producer.send(&message)).await.ok().map(|outcome| {
            // A late answer must never be taken for another send's.
            outcome.map(|receipt| assert_eq!(receipt.offset, number)).map_err(|error| error.kind())
        }));
        let (sends, bytes) = producer.shared.sender.permits.free();
        assert!(sends <= SENDS_MAX && bytes <= BYTES_MAX, "a permit was released twice");
    }
    outcomes
}

/// The seed fixes each send's size, fate and cancellation, and the threads add their own races. `SEED=7` runs one.
#[tokio::test]
async fn permits_are_never_exceeded_and_never_leak() {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut unseen: HashSet<_> = [ErrorKind::PermitTimeout, ErrorKind::OutcomeUnknown, ErrorKind::Refused]
        .map(|kind| Some(Err(kind)))
        .into_iter()
        .chain([Some(Ok(())), None])
        .collect();
    let (mut late_answers, mut peak_sends) = (0, 0);
    for seed in only.map_or(0..500, |seed| seed..seed + 1) {
        println!("seed {seed}");
        let (address, script) = serve().await;
        let producer = Producer::builder(address)
            .max_in_flight(SENDS_MAX)
            .max_in_flight_bytes(BYTES_MAX)
            .permit_timeout(Duration::from_millis(25))
            .send_timeout(SEND_TIMEOUT)
            .max_resends(1);
        let producer = producer.connect().await.unwrap();
        let callers = (0..16).map(|caller| {
            let (runtime, race) =
                (Handle::current(), race(producer.clone(), script.clone(), seed * 16 + caller));
            spawn_blocking(move || runtime.block_on(race))
        });
        for caller in callers.collect::<Vec<_>>() {
            caller.await.unwrap().iter().for_each(|outcome| _ = unseen.remove(outcome));
        }
        until("every permit is back", || producer.shared.sender.permits.free() == (SENDS_MAX, BYTES_MAX))
            .await;
        let script = script.lock().unwrap();
        assert!(script.peak.0 <= SENDS_MAX && script.peak.1 <= BYTES_MAX, "{:?} were in flight", script.peak);
        (late_answers, peak_sends) = (late_answers + script.late_answers, peak_sends.max(script.peak.0));
        // A slow machine may need more seeds to meet every case.
        if only.is_some() || (seed >= 7 && unseen.is_empty() && late_answers > 0 && peak_sends == SENDS_MAX) {
            return;
        }
    }
    panic!("never met: {unseen:?}, with {late_answers} late answers and at most {peak_sends} in flight");
}

#[tokio::test]
async fn a_cancelled_send_keeps_its_room_until_its_connection_ends() {
    let (address, script) = serve().await;
    let builder = Producer::builder(address).max_in_flight_bytes(1500).permit_timeout(Duration::ZERO);
    let producer = builder.send_timeout(Duration::from_secs(3600)).max_resends(0).connect().await.unwrap();
    let kind_of = async |fate, bytes| {
        producer.send(&numbered(&script, fate, bytes).1).await.map(drop).map_err(|error| error.kind())
    };
    let at_once = Fate::Answer(0, Duration::ZERO);
    tokio::select! {
        outcome = kind_of(Fate::Silence, 1000) => panic!("{outcome:?}"),
        () = until("it has arrived", || script.lock().unwrap().arrivals == 1) => {}
    }
    assert_eq!(kind_of(at_once, 1000).await, Err(ErrorKind::PermitTimeout));
    assert_eq!(kind_of(at_once, 1501).await, Err(ErrorKind::Invalid));
    assert_eq!(kind_of(Fate::HangUp, 1).await, Err(ErrorKind::OutcomeUnknown));
    assert_eq!(kind_of(at_once, 1000).await, Ok(()));
}

#[tokio::test]
async fn only_code_0_is_success_and_only_doubt_is_resent() {
    let (address, script) = serve().await;
    let producer = Producer::builder(address).max_resends(1).connect().await.unwrap();
    let (unknown, refused) = ((ErrorKind::OutcomeUnknown, 2), (ErrorKind::Refused, 1));
    for (code, expected) in
        [(1, unknown), (10, unknown), (11, unknown), (12, unknown), (13, refused), (16, refused)]
    {
        let error =
            producer.send(&numbered(&script, Fate::Answer(code, Duration::ZERO), 1).1).await.unwrap_err();
        let attempts = std::mem::take(&mut script.lock().unwrap().arrivals);
        assert_eq!((error.code(), (error.kind(), attempts)), (Some(code), expected));
    }
}
