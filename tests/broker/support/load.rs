//! A random mix of sends, pulls, commits and changes of topics, and the check of all that was acknowledged.

use std::collections::{BTreeMap, HashMap};

use kerolox::internals::log::Position;
use kerolox::internals::wire::request;

use super::history::{History, QueueName, Violation, body};
use super::link::{Link, Request, number};
use super::simulation::{SimulatedLink, Simulation};

const QUEUES: u32 = 4;
const IN_FLIGHT_MAX: usize = 6;

enum Asked {
    Send(String, Vec<u64>),
    Pull(QueueName),
    Commit(QueueName, u64),
    Create(String),
    Delete(String),
}

pub struct Client {
    /// Which of the three it is. Each queue's commits come from one, so that they arrive in order.
    seat: usize,
    number: u64,
    pub link: SimulatedLink,
    asked: HashMap<i32, Asked>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Topic {
    Creating,
    Created,
    Deleting,
    Deleted,
}

pub struct Load {
    rng: fastrand::Rng,
    pub history: History,
    /// Names are never reused.
    topics: BTreeMap<String, Topic>,
    /// The next offset to pull, and the highest whose commit was answered.
    progress: BTreeMap<QueueName, (u64, u64)>,
    counter: i32,
}

impl Load {
    pub fn new(seed: u64) -> Load {
        let (history, topics, progress) = Default::default();
        Load { rng: fastrand::Rng::with_seed(seed), history, topics, progress, counter: 0 }
    }

    pub fn connect(&mut self, simulation: &Simulation, seat: usize) -> Client {
        self.counter += 1;
        Client { seat, number: self.counter as u64, link: simulation.connect(), asked: HashMap::new() }
    }

    pub fn ask(&mut self, client: &mut Client) {
        if client.asked.len() >= IN_FLIGHT_MAX {
            return;
        }
        self.counter += 1;
        let usable =
            self.topics.iter().filter(|(_, state)| matches!(state, Topic::Created | Topic::Deleting));
        let usable: Vec<_> = usable.map(|(name, _)| name.clone()).collect();
        let is_creating = client.asked.values().any(|asked| matches!(asked, Asked::Create(_)));
        let (request, asked) = match (self.rng.choice(&usable).cloned(), self.rng.u8(..200)) {
            (None, _) if is_creating => return,
            (None, _) | (_, 0) => {
                let name = format!("topic-{}", self.counter);
                self.topics.insert(name.clone(), Topic::Creating);
                (Request::topic(&name, QUEUES), Asked::Create(name))
            }
            (Some(name), 1) if usable.len() > 2 => {
                self.topics.insert(name.clone(), Topic::Deleting);
                (Request::delete_topic(&name), Asked::Delete(name))
            }
            (Some(name), choice) => self.use_queue(client, (name, self.rng.clone().u32(..QUEUES)), choice),
        };
        client.link.write(&request.numbered(self.counter).encode());
        client.asked.insert(self.counter, asked);
    }

    fn use_queue(&mut self, client: &Client, queue: QueueName, choice: u8) -> (Request, Asked) {
        let (topic, id, next) = (&queue.0, queue.1, self.progress.entry(queue.clone()).or_default().0);
        if choice < 40 && client.seat == id as usize % 3 {
            return (Request::commit(topic, id, next), Asked::Commit(queue, next));
        } else if choice < 70 {
            return (Request::pull(topic, id, next), Asked::Pull(queue));
        }
        let count = if choice < 85 { self.rng.usize(2..5) } else { 1 };
        let ids: Vec<_> = (0..count).map(|_| self.history.begin_send(client.number)).collect();
        let len_max = [100, 1000, 6000][self.rng.usize(..3)];
        let bodies: Vec<_> = ids.iter().map(|&id| body(id, self.rng.usize(..len_max))).collect();
        let request = if count > 1 {
            Request::batch(topic, id, &bodies)
        } else {
            Request::send(topic, id, &*bodies[0])
        };
        (request, Asked::Send(queue.0, ids))
    }

    pub fn hear(&mut self, client: &mut Client) {
        while let Some(answer) = client.link.try_read() {
            match (
                client.asked.remove(&answer.header.opaque).expect("one answer to each request"),
                answer.header.code,
            ) {
                (Asked::Send(topic, ids), _) => self.history.handle_send_answer(&topic, &ids, &answer),
                (Asked::Pull(queue), 0 | 21) => {
                    self.history.handle_pull_answer(&queue, &answer);
                    let next = &mut self.progress.entry(queue).or_default().0;
                    *next = number(&answer, "nextBeginOffset").max(*next);
                }
                (Asked::Commit(queue, offset), 0) => self.progress.entry(queue).or_default().1 = offset,
                (Asked::Create(name), 0) => _ = self.topics.insert(name, Topic::Created),
                (Asked::Delete(name), 0) => _ = self.topics.insert(name, Topic::Deleted),
                _ => {}
            }
        }
    }

    pub fn check(&mut self, simulation: &Simulation) -> Result<(), String> {
        let mut link = simulation.connect();
        let log = simulation.world().engine.as_ref().unwrap().shared.log.clone();
        let may_expire = |position| {
            let bytes_from_there = log.durable.get() - log.geometry.segment(Position(position)).0;
            log.settings.retention_bytes.is_some_and(|max| bytes_from_there as u64 > max)
        };
        for (name, state) in &mut self.topics {
            let exists = link.call(&Request::new(request::TOPIC_CONFIG).with("topic", name)).header.code == 0;
            if *state == if exists { Topic::Deleted } else { Topic::Created } {
                self.history.violations.push(Violation::LostSetting(format!("whether {name} exists")));
            }
            *state = if exists { Topic::Created } else { Topic::Deleted };
            for id in (0..QUEUES).filter(|_| exists) {
                let queue = (name.clone(), id);
                self.history.check_queue(&queue, 0, &link.try_drain(name, id, 0)?, may_expire);
                let committed = self.progress.get(&queue).map_or(0, |progress| progress.1);
                let query =
                    Request::on_queue(request::QUERY_OFFSET, name, id).with("setZeroIfNotFound", false);
                let stored = link.call(&query).header.fields.field("offset").number_or(0u64).unwrap();
                if stored < committed {
                    self.history.violations.push(Violation::LostSetting(format!("the offset on {queue:?}")));
                }
            }
        }
        Ok(())
    }
}
