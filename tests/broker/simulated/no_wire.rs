//! Drives the engine with typed requests and no protocol at all. It is also the smallest example of a front end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kerolox::internals::cluster::{LocalBroker, Routes};
use kerolox::internals::engine::{
    Blocked, ClientKey, ConsumerHeartbeat, CoordinatorRequest, Declined, Dispatcher, Engine, Frontend,
    Heartbeat, LeaseTerms, Notice, OffsetRequest, Outbound, Output, Pools, PullFilter, PullRequest,
    PullStatus, QueueName, ReceiveRequest, Request, RequestContext, RequestId, Response, Session, Shared,
    Tenure,
};
use kerolox::internals::message::{Item, Layout, Message, SendRequest};
use kerolox::internals::metrics::Count;
use kerolox::internals::model::{ErrorKind, QueueOffset, RequestError};
use kerolox::internals::runtime::Now;
use kerolox::internals::state::{ConnectionId, Filter, Software, Start, Subscription};

use crate::support::simulation::Simulation;

const QUEUE: QueueName<'static> = QueueName { topic: "orders", queue_id: 1 };

/// A front end that only keeps what the engine tells it.
#[derive(Default)]
struct Recorder {
    outputs: Vec<Output>,
    resumed: Vec<ConnectionId>,
}

impl Frontend for Recorder {
    fn new(_: &Arc<Shared>, _: Arc<Pools>) -> Recorder {
        Recorder::default()
    }

    fn deliver(&mut self, outbound: Outbound, _: Instant) {
        if !matches!(outbound.output, Output::Nothing) {
            self.outputs.push(outbound.output);
        }
    }

    fn resume(&mut self, session: ConnectionId, error: Option<RequestError>) {
        assert_eq!(error, None);
        self.resumed.push(session);
    }

    fn submit_unblocked(&mut self, _: &mut Dispatcher<'_>, _: Now) {}

    fn handle_second(&mut self, _: Instant) -> Vec<Count> {
        Vec::new()
    }

    fn session_count(&self) -> usize {
        1
    }
}

/// An engine of three shards, and one session on the last of them.
struct Broker {
    engine: Engine<Recorder>,
    session: Arc<Session>,
    now: Now,
}

impl Broker {
    /// Takes only its disk, its settings and its time from the simulation.
    fn open(simulation: &Simulation) -> Broker {
        let world = simulation.world();
        let local = LocalBroker { cluster: "c".into(), name: "b".into(), address: "127.0.0.1:1".into() };
        let (disk, routes) = (Arc::new(world.disk.clone()), Arc::new(Routes::new(local, 1000)));
        let mut engine = Engine::open(disk, world.settings.clone(), routes, None, || world.now).unwrap();
        let address = ([127, 0, 0, 1], 1).into();
        let session = engine.shards[2].open_session(address, address);
        Broker { engine, session, now: world.now }
    }

    fn submit(&mut self, id: u64, request: Request<'_>) -> Result<(), Declined> {
        let from = RequestContext {
            session: &self.session,
            id: Some(RequestId(id)),
            account: None,
            body_bytes: 0,
            bytes_behind: 0,
            catalog_error: None,
            now: self.now,
        };
        let (_, mut dispatcher) = self.engine.shards[2].begin_input(self.now);
        dispatcher.submit(request, &from)?;
        dispatcher.flush();
        Ok(())
    }

    /// Runs every part for a tenth of a second, and returns what the session was told.
    fn run(&mut self) -> Vec<Output> {
        self.run_steps(100, Duration::from_millis(1))
    }

    fn run_steps(&mut self, steps: u32, step: Duration) -> Vec<Output> {
        for _ in 0..steps {
            self.now = self.now + step;
            self.engine.allocator.step(self.now.instant);
            self.engine.flush_core.step(self.now.instant);
            self.engine.shards.iter_mut().for_each(|shard| shard.turn(self.now));
        }
        std::mem::take(&mut self.engine.shards[2].frontend.outputs)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Response, RequestError> {
        self.submit(7, request).unwrap();
        match <[Output; 1]>::try_from(self.run()).unwrap() {
            [Output::Response(RequestId(7), response)] => Ok(response),
            [Output::Failures(requests, error)] if requests == [RequestId(7)] => Err(error),
            other => panic!("not the outcome of the request: {other:?}"),
        }
    }

    /// The first send creates the topic, and must be submitted again once its session is resumed.
    fn create_topic(&mut self) {
        assert!(matches!(self.submit(0, send(b"")), Err(Declined::Blocked(Blocked::Catalog))));
        assert!(self.run().is_empty());
        assert_eq!(self.engine.shards[2].frontend.resumed, [self.session.id]);
    }
}

fn send(body: &[u8]) -> Request<'_> {
    Request::Send(SendRequest {
        topic: QUEUE.topic,
        queues_if_new: 2,
        queue_id: Some(QUEUE.queue_id),
        system_flag: 0,
        born_ms: 1,
        reconsume_times: 0,
        retries_max: None,
        is_prepared: false,
        producer_group: None,
        is_batch: false,
        single: Item { user_flag: 0, body, properties: b"" },
    })
}

fn pull(offset: u64, hold: Duration) -> Request<'static> {
    Request::Pull(PullRequest {
        group: "billing",
        queue: QUEUE,
        offset: QueueOffset(offset),
        messages_max: 32,
        bytes_max: usize::MAX,
        commit: None,
        hold,
        filter: PullFilter::Own { kind: "TAG", expression: "*" },
        layout: Layout::OLDEST,
        client: ClientKey::Host([127, 0, 0, 1].into()),
    })
}

fn bodies(response: &Response) -> Vec<&[u8]> {
    let Response::Pulled(pulled) = response else { panic!("not the result of a pull: {response:?}") };
    assert_eq!(pulled.status, PullStatus::Found);
    let mut rest = pulled.messages();
    std::iter::from_fn(|| Message::decode(&mut rest)).map(|message| message.body).collect()
}

#[test]
fn messages_and_offsets_survive_a_power_cut() {
    let simulation = Simulation::new(1);
    let mut broker = Broker::open(&simulation);
    broker.create_topic();
    broker.submit(1, send(b"first")).unwrap();
    broker.submit(2, send(b"second")).unwrap();
    let mut places = Vec::new();
    for output in broker.run() {
        let Output::Receipts(receipts) = output else { panic!("not receipts: {output:?}") };
        places.extend(receipts.iter().map(|it| (it.request, it.queue_id, it.queue_offset)));
    }
    assert_eq!(places, [(RequestId(1), 1, QueueOffset(0)), (RequestId(2), 1, QueueOffset(1))]);
    let commit =
        OffsetRequest::Commit { group: "billing".into(), offset: QueueOffset(1), may_be_tool: false };
    assert!(matches!(broker.call(Request::Offset(QUEUE, commit)), Ok(Response::Done)));

    drop(broker);
    simulation.cut_power();
    let mut broker = Broker::open(&simulation);
    let query = OffsetRequest::Query { group: "billing".into(), only_stored: true };
    assert!(matches!(broker.call(Request::Offset(QUEUE, query)), Ok(Response::Offset(QueueOffset(1)))));
    assert_eq!(bodies(&broker.call(pull(0, Duration::ZERO)).unwrap()), [&b"first"[..], b"second"]);
}

#[test]
fn a_held_pull_is_answered_by_a_send() {
    let simulation = Simulation::new(2);
    let mut broker = Broker::open(&simulation);
    broker.create_topic();
    broker.submit(1, pull(0, Duration::from_secs(20))).unwrap();
    assert!(broker.run().is_empty());
    broker.submit(2, send(b"news")).unwrap();
    match &broker.run()[..] {
        [Output::Receipts(_), Output::Response(RequestId(1), response)] => {
            assert_eq!(bodies(response), [b"news"])
        }
        other => panic!("not a receipt and then the pull's result: {other:?}"),
    }
}

#[test]
fn a_lease_is_renewed_while_its_session_is_open_but_for_three_hours_at_most() {
    let simulation = Simulation::new(5);
    let mut broker = Broker::open(&simulation);
    broker.create_topic();
    broker.submit(1, send(b"slow")).unwrap();
    broker.run();
    let terms = LeaseTerms {
        messages_max: 1,
        invisible: Duration::from_secs(60),
        tenure: Tenure::Renewed,
        starts_at_first: true,
        is_orderly: false,
        retries_max: u32::MAX,
        client_ms: 0,
    };
    let mut is_leased_after = |minutes: u32| {
        broker.run_steps(60 * minutes, Duration::from_secs(1));
        let receive = ReceiveRequest {
            group: "billing",
            topic: QUEUE.topic,
            queue_id: None,
            filter_kind: "TAG",
            filter_expression: "*",
            filter: Filter::All,
            layout: Layout::OLDEST,
            hold: Duration::ZERO,
            terms,
        };
        matches!(broker.call(Request::Receive(receive)), Ok(Response::Received(it)) if !it.messages.is_empty())
    };
    assert_eq!([0, 2, 175, 6].map(&mut is_leased_after), [true, false, false, true]);
}

#[test]
fn a_new_member_gets_a_notice_to_rebalance() {
    let simulation = Simulation::new(3);
    let mut broker = Broker::open(&simulation);
    let subscription =
        Subscription { topic: "orders".into(), kind: "TAG".into(), expression: "*".into(), version: 1 };
    let consumer = ConsumerHeartbeat {
        group: "billing".into(),
        is_broadcast: false,
        is_active: false,
        start: Start::First,
        subscriptions: vec![subscription],
    };
    let heartbeat = Heartbeat {
        client_id: "one".into(),
        software: Software { language: "RUST", version: 1, is_grpc: false },
        layout: Layout::OLDEST,
        producer_groups: Vec::new(),
        consumers: vec![consumer],
        omits_subscriptions: false,
    };
    broker.submit(1, CoordinatorRequest::Heartbeat(heartbeat).into()).unwrap();
    let outputs = broker.run();
    let [Output::Notice(notice), Output::Response(RequestId(1), Response::Done)] = &outputs[..] else {
        panic!("not a notice and then the response: {outputs:?}");
    };
    assert!(matches!(&**notice, Notice::Rebalance { group } if &**group == "billing"));
    let members = broker.call(CoordinatorRequest::MemberIds("billing".into()).into());
    assert!(matches!(members, Ok(Response::MemberIds(ids)) if ids == ["one"]));
}

#[test]
fn errors_say_what_happened() {
    let simulation = Simulation::new(4);
    let mut broker = Broker::open(&simulation);
    let declined = broker.submit(1, Request::Offset(QUEUE, OffsetRequest::Min));
    assert!(matches!(declined, Err(Declined::Failed(error)) if error.kind == ErrorKind::NoSuchTopic));
    broker.create_topic();
    let query = OffsetRequest::Query { group: "billing".into(), only_stored: true };
    assert_eq!(broker.call(Request::Offset(QUEUE, query)).unwrap_err().kind, ErrorKind::NotFound);

    // The send whose sync fails may be on the disk. Those after it certainly are not.
    simulation.disk().set_faults(|faults| faults.calls_until_error = Some(1));
    assert_eq!(broker.call(send(b"lost?")).unwrap_err().kind, ErrorKind::Unknown);
    assert_eq!(broker.call(send(b"refused")).unwrap_err().kind, ErrorKind::NotStored);
}
