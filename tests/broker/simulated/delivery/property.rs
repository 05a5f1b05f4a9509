//! Every acknowledged message that a known reader wants reaches it, directly or through its retry topic.
//!
//! Consumers come, go and change their filters while the topic is resized, a second broker joins, offsets are reset,
//! the table of offsets fills up and brokers crash, some with a damaged last frame. `SEED=n` replays one seed, and `RUNS=n` tries more.

use std::collections::{BTreeMap, BTreeSet};

use kerolox::internals::message::{Item, decode_offset_id};
use kerolox::internals::mutation::{Guard, Mutation};

use super::consumer::{Consumer, Kind, OffsetFile, Setup, TICK};
use super::site::Site;
use crate::support::link::{Link, Request};
use crate::support::simulation::{SimulatedLink, assert_replays};

const RUNS: u64 = 24;
const SEGMENT_BYTES: u64 = 1 << 20;
const LOAD_TICKS: u32 = 1600;
const SETTLE_TICKS: u32 = 3600;
/// The last ends in an ideographic space, which Java does not trim.
const TAGS: [&str; 3] = ["a", "b", "pay\u{3000}"];
/// So long that the name of its retry topic is more than Java 4 can parse.
const LONG_NAME: &str = concat!(
    "first-offset-group-0123456789-0123456789-0123456789-0123456789",
    "-0123456789-0123456789-0123456789-0123456789-0123456789-0123456789",
);
const _: () = assert!(LONG_NAME.len() + "%RETRY%".len() > 127);
/// More than the offsets that a broker has room for.
const FILLER_QUEUES: u32 = 7000;

/// What went wrong: a reader is still owed these messages.
#[derive(Debug)]
struct Skipped {
    reader: String,
    messages: Vec<usize>,
}

/// A clustering group, or one member of a broadcast group, and what it is owed.
struct Reader {
    /// For its next member.
    setup: Setup,
    members: Vec<Consumer>,
    file: OffsetFile,
    is_known: bool,
    /// By number. It includes messages that may never be acknowledged.
    owed: BTreeSet<usize>,
}

impl Reader {
    /// While nobody is running, any message may turn out to be wanted.
    fn wants(&self, tag: &str) -> bool {
        self.members.is_empty() || self.members.iter().any(|member| member.setup.tags.contains(&tag))
    }
}

struct Message {
    broker: usize,
    tag: &'static str,
    is_acknowledged: bool,
}

struct Run {
    site: Site,
    rng: fastrand::Rng,
    is_ordered: bool,
    may_fill_table: bool,
    /// One for each broker that has the topic.
    producers: BTreeMap<usize, SimulatedLink>,
    /// A message's body is its place here.
    messages: Vec<Message>,
    readers: Vec<Reader>,
    starts: i64,
}

impl Run {
    fn new(seed: u64) -> Run {
        let site = Site::start(seed, 2, |settings| {
            (settings.log.memory_bytes, settings.log.segment_bytes) =
                (16 << 20, Some(SEGMENT_BYTES as usize));
        });
        let kinds = [
            ("last", Kind::Concurrent, false),
            (LONG_NAME, Kind::Concurrent, true),
            ("orderly", Kind::Orderly, false),
            ("broadcast", Kind::Broadcast, false),
            ("broadcast", Kind::Broadcast, false),
        ];
        let reader = |(index, (group, kind, starts_at_first))| {
            let (client_id, tags) = (format!("host-{index}"), TAGS[index % 2..].to_vec());
            let setup =
                Setup { group, kind, starts_at_first, is_old: index == 0, client_id, tags, speed: 100 };
            Reader {
                setup,
                members: Vec::new(),
                file: OffsetFile::new(),
                is_known: false,
                owed: BTreeSet::new(),
            }
        };
        let mut run = Run {
            site,
            rng: fastrand::Rng::with_seed(seed),
            is_ordered: seed % 4 == 1,
            may_fill_table: seed % 8 == 2,
            producers: BTreeMap::new(),
            messages: Vec::new(),
            readers: kinds.into_iter().enumerate().map(reader).collect(),
            starts: 0,
        };
        run.add_broker(0);
        run
    }

    /// Returns how many messages were acknowledged.
    fn finish(mut self) -> Result<usize, Skipped> {
        for _ in 0..LOAD_TICKS {
            self.disturb();
            self.produce();
            self.tick();
        }
        self.calm_down();
        for _ in 0..SETTLE_TICKS {
            self.tick();
            if self.skipped().is_none() {
                break;
            }
        }
        self.skipped().map_or(Ok(self.messages.iter().filter(|it| it.is_acknowledged).count()), Err)
    }

    fn skipped(&self) -> Option<Skipped> {
        self.readers.iter().find_map(|reader| {
            let messages: Vec<_> =
                reader.owed.iter().copied().filter(|&it| self.messages[it].is_acknowledged).collect();
            let reader = format!("{} on {}", reader.setup.group, reader.setup.client_id);
            (!messages.is_empty()).then_some(Skipped { reader, messages })
        })
    }

    fn disturb(&mut self) {
        let (broker, reader) = (self.rng.usize(..self.producers.len()), self.rng.usize(..self.readers.len()));
        match self.rng.u32(..1600) {
            0..14 => self.start_member(reader),
            14..26 => self.stop_member(reader),
            26..32 => {
                let resize = Request::resize("t", self.rng.u32(1..=5));
                self.operate(broker, &resize);
                self.maybe_crash(broker);
            }
            32..34 => self.crash(broker),
            34..37 if self.readers[reader].setup.kind != Kind::Broadcast => self.reset(reader, broker),
            37..39 if self.producers.len() == 1 => self.add_broker(1),
            42 => self.damage_last_frame(broker),
            39..42 if std::mem::take(&mut self.may_fill_table) => self.fill_offset_table(broker),
            _ => {}
        }
    }

    /// Ends every disturbance that is meant to hold consumers up, as an operator would in the end.
    fn calm_down(&mut self) {
        for broker in 0..self.producers.len() {
            assert!(self.operate(broker, &Request::delete_topic("filler")));
        }
        for index in 0..self.readers.len() {
            let reader = &mut self.readers[index];
            if reader.setup.kind == Kind::Broadcast {
                if reader.members.is_empty() {
                    self.start_member(index);
                }
            } else if reader.members.len() != 1
                && (reader.members.is_empty() || reader.setup.kind == Kind::Orderly)
            {
                // An orderly group waits for as long as its members disagree, so one that wants everything replaces them.
                self.start_with(index, TAGS.to_vec());
                let members = &mut self.readers[index].members;
                members.drain(..members.len() - 1).for_each(|mut member| member.stop(&self.site));
            }
        }
    }

    fn operate(&mut self, broker: usize, request: &Request) -> bool {
        let mut link = self.site.brokers[broker].connect();
        self.site.call(&mut link, request).header.code == 0
    }

    fn add_broker(&mut self, broker: usize) {
        let topic = if self.is_ordered { Request::ordered_topic("t", 3, 8) } else { Request::topic("t", 3) };
        assert!(self.operate(broker, &topic));
        self.connect_producer(broker);
    }

    fn fill_offset_table(&mut self, broker: usize) {
        assert!(self.operate(broker, &Request::topic("filler", FILLER_QUEUES)));
        let mut link = self.site.brokers[broker].connect();
        (0..FILLER_QUEUES)
            .for_each(|queue| link.write(&Request::commit("filler", queue, 0).oneway().encode()));
        self.site.call(&mut link, &Request::commit("filler", 0, 0));
    }

    fn start_member(&mut self, index: usize) {
        let reader = &self.readers[index];
        let mut tags = reader.setup.tags.clone();
        if reader.setup.kind != Kind::Broadcast && self.rng.bool() {
            tags = TAGS.into_iter().filter(|_| self.rng.bool()).collect();
        }
        let members_max = if reader.setup.kind == Kind::Broadcast { 1 } else { 3 };
        if reader.members.len() < members_max && !tags.is_empty() {
            self.start_with(index, tags);
        }
    }

    fn start_with(&mut self, index: usize, tags: Vec<&'static str>) {
        self.starts += 1;
        let reader = &mut self.readers[index];
        (reader.setup.tags, reader.setup.speed) = (tags, if self.rng.u8(..4) == 0 { 15 } else { 100 });
        let mut setup = reader.setup.clone();
        if setup.kind != Kind::Broadcast {
            setup.client_id = format!("{}@{}", setup.client_id, self.rng.u32(..));
        }
        let file = std::mem::take(&mut reader.file);
        reader.members.push(Consumer::start(setup, file, self.starts * 1000, &self.site, self.rng.u64(..)));
        if !std::mem::replace(&mut reader.is_known, true) && reader.setup.starts_at_first {
            reader.owed.extend(0..self.messages.len());
        }
        self.forgive_unwanted(index);
    }

    fn stop_member(&mut self, index: usize) {
        let reader = &mut self.readers[index];
        if reader.members.is_empty() {
            return;
        }
        let mut member = reader.members.remove(self.rng.usize(..reader.members.len()));
        if self.rng.bool() {
            member.stop(&self.site);
        }
        // A container that is replaced loses its file.
        if self.rng.u8(..4) > 0 {
            reader.file = member.file;
        }
        self.forgive_unwanted(index);
    }

    /// A message that no running member wants may be passed over.
    fn forgive_unwanted(&mut self, index: usize) {
        let reader = &mut self.readers[index];
        let wanted: Vec<_> = TAGS.into_iter().filter(|tag| reader.wants(tag)).collect();
        reader.owed.retain(|&number| wanted.contains(&self.messages[number].tag));
    }

    /// A reset to the first offset makes the group want everything again, and one to the last makes it want nothing.
    fn reset(&mut self, index: usize, broker: usize) {
        let to_first = self.rng.u8(..4) > 0;
        let reset =
            Request::reset("t", if to_first { 0 } else { -1 }).with("group", self.readers[index].setup.group);
        if !self.operate(broker, &reset) {
            return;
        }
        let (reader, messages) = (&mut self.readers[index], &self.messages);
        if to_first {
            reader.owed.extend((0..messages.len()).filter(|&number| messages[number].broker == broker));
        } else {
            reader.owed.retain(|&number| messages[number].broker != broker);
        }
        self.forgive_unwanted(index);
        self.maybe_crash(broker);
    }

    /// The steps that follow a request take only a few syncs, and a crash must be able to fall between any two.
    fn maybe_crash(&mut self, broker: usize) {
        if self.rng.u8(..3) == 0 {
            (0..self.rng.usize(..300)).for_each(|_| self.site.brokers[broker].step());
            self.crash(broker);
        }
    }

    fn crash(&mut self, broker: usize) {
        self.site.brokers[broker].cut_power();
        self.restart(broker);
    }

    /// One bit flips in the first of several messages that consumers may have seen, before the mark vouches for their
    /// frame. That message may be lost, and no other.
    fn damage_last_frame(&mut self, broker: usize) {
        let (simulation, mut mark) = (self.site.brokers[broker].clone(), Vec::new());
        simulation.disk().tamper("mark", |bytes| mark.clone_from(bytes));
        let numbers: Vec<_> = (0..5).map(|_| self.add_message(broker, TAGS[1])).collect();
        let mut batch = Vec::new();
        for number in &numbers {
            Item { user_flag: 0, body: &number.to_be_bytes(), properties: b"TAGS\x01b\x02" }.pack(&mut batch);
        }
        let receipt = simulation.connect().ok(&Request::send("t", 0, batch).with("m", true));
        let ids = receipt.header.fields.field("msgId").text().unwrap();
        let (_, position) = decode_offset_id(ids.split(',').next().unwrap()).unwrap();
        numbers.iter().for_each(|&number| self.messages[number].is_acknowledged = true);
        (0..100).for_each(|_| simulation.step());

        // Damage before a later frame or a checkpoint stops the start, for an operator to see to.
        let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
        simulation.kill();
        let (segment, at) = (position - position % SEGMENT_BYTES, position % SEGMENT_BYTES);
        let frames_end = position.next_multiple_of(4096) - segment;
        let name = format!("{segment:020}.log");
        let mut is_last = false;
        simulation
            .disk()
            .tamper(&name, |bytes| is_last = bytes[frames_end as usize..].iter().all(|&byte| byte == 0));
        if is_last && log.durable.get().0 == segment + frames_end && frames_end < SEGMENT_BYTES {
            simulation.disk().tamper("mark", |bytes| *bytes = mark);
            simulation.disk().tamper(&name, |bytes| bytes[at as usize + 100] ^= 1);
            self.messages[numbers[0]].is_acknowledged = false;
        }
        self.restart(broker);
    }

    fn restart(&mut self, broker: usize) {
        self.site.brokers[broker].world().settings.shards = self.rng.usize(1..=3);
        self.site.start_again(broker);
        self.connect_producer(broker);
    }

    fn connect_producer(&mut self, broker: usize) {
        let address = if self.rng.bool() { "[::1]:1" } else { "127.0.0.1:1" };
        self.producers.insert(broker, self.site.brokers[broker].connect_from(address));
    }

    fn produce(&mut self) {
        let (broker, tag) = (self.rng.usize(..self.producers.len()), TAGS[self.rng.usize(..TAGS.len())]);
        let number = self.add_message(broker, tag);
        let send = Request::send("t", self.rng.u32(..8), number.to_be_bytes()).tagged(tag);
        self.producers.get_mut(&broker).unwrap().write(&send.numbered(number as i32).encode());
    }

    /// Call just before it is sent. Returns its number.
    fn add_message(&mut self, broker: usize, tag: &'static str) -> usize {
        let number = self.messages.len();
        self.messages.push(Message { broker, tag, is_acknowledged: false });
        for reader in self.readers.iter_mut().filter(|reader| reader.is_known && reader.wants(tag)) {
            reader.owed.insert(number);
        }
        number
    }

    fn tick(&mut self) {
        self.site.tick(TICK, 120);
        for producer in self.producers.values_mut() {
            while let Some(answer) = producer.try_read() {
                assert_eq!(answer.header.code, 0, "{}", answer.header.remark);
                self.messages[answer.header.opaque as usize].is_acknowledged = true;
            }
        }
        for reader in &mut self.readers {
            for number in reader.members.iter_mut().flat_map(|member| member.tick(&self.site)) {
                reader.owed.remove(&number);
            }
        }
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

#[test]
fn no_wanted_message_is_skipped() {
    let first = setting("SEED").unwrap_or(0);
    let runs = setting("RUNS").unwrap_or(if setting("SEED").is_some() { 1 } else { RUNS });
    for seed in first..first + runs {
        match Run::new(seed).finish() {
            Ok(acknowledged) => {
                assert!(acknowledged > 1000, "seed {seed}: only {acknowledged} were acknowledged")
            }
            Err(Skipped { reader, messages }) => panic!("seed {seed}: {reader} never got {messages:?}"),
        }
    }
}

#[test]
fn leaving_out_any_one_rule_skips_messages() {
    let rules = [
        Guard::Reopen,
        Guard::StartAtOrigin,
        Guard::AskNeighbours,
        Guard::FollowBroadcastMembers,
        Guard::ShareFiltered,
        Guard::LogResets,
    ];
    for rule in rules {
        let _mutation = Mutation::disable(rule);
        let failed = (0..200).find(|&seed| Run::new(seed).finish().is_err());
        println!("without {rule:?}, the first seed that skips messages is {failed:?}");
        assert!(failed.is_some(), "nothing was skipped without {rule:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_replays(|seed| assert!(Run::new(seed).finish().is_ok()));
}
