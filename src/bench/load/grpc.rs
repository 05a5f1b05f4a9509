//! A load over gRPC. It makes the calls that the stock SDKs make, with their headers: one for each send, one for each
//! batch that is received, and one for each acknowledgement.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::{self, FuturesUnordered};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};
use indicatif::ProgressBar;
use tokio::time::{sleep_until, timeout};
use tonic::Streaming;

use super::content::{Content, Syntax};
use super::id::MessageId;
use super::meter::{LoadResult, PROGRESS_STEPS, Stats};
use super::schedule::Schedule;
use super::thread;
use super::tracker::Tracker;
use crate::bench::{Workload, histogram};
use crate::client::Security;
use crate::grpc::channel::{CLIENT_ID_HEADER, Channel};
use crate::grpc::proto::{self, ClientType, Code, MessageType, Resource, Rpc, Status, TelemetryCommand};
use crate::grpc::signature::{self, DATE_HEADER};
use crate::message::properties;
use crate::runtime::Now;

/// How long a lease lasts, and the shortest poll that RocketMQ takes.
const INVISIBLE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(5);

/// The connections of one step of a run. It runs on the thread that awaits it.
pub struct GrpcLoad<'a> {
    workload: &'a Workload,
    topics: Vec<String>,
    clients: Vec<Client>,
    bar: &'a ProgressBar,
}

/// One connection, with a client of its own.
struct Client {
    channel: Channel,
    headers: HeaderMap,
    /// RocketMQ serves a consumer only once it has had its settings on this stream.
    _telemetry: Option<Streaming<TelemetryCommand>>,
}

impl<'a> GrpcLoad<'a> {
    /// With `consumes`, the clients are members of the workload's lease group.
    pub async fn connect(
        endpoint: &str,
        workload: &'a Workload,
        security: &Security,
        consumes: bool,
        bar: &'a ProgressBar,
    ) -> Result<GrpcLoad<'a>> {
        let mut load = GrpcLoad { workload, topics: workload.topic_names(), clients: Vec::new(), bar };
        for _ in 0..workload.connections.min(workload.in_flight) {
            let client = Client::connect(
                endpoint,
                security,
                consumes.then(|| load.consumer_settings()),
                workload.timeout,
            );
            let client = timeout(workload.timeout, client)
                .await
                .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
            load.clients.push(client.with_context(|| format!("cannot use gRPC at {endpoint}"))?);
        }
        Ok(load)
    }

    pub async fn send(&self, tracker: &mut Tracker) -> Result<LoadResult> {
        let (workload, content) = (self.workload, tracker.content.clone());
        let (mut schedule, mut stats) = (Schedule::new(workload), Stats::new(workload.window()));
        stats.send_delay = workload.rate.map(|_| histogram::new());
        let (mut sends, batch) = (FuturesUnordered::new(), u64::from(workload.batch));
        let (cpu_before, start) = (thread::cpu_time(), Now::read());
        loop {
            let now = start.instant.elapsed();
            while sends.len() < workload.in_flight
                && let Some((number, planned)) = schedule.take(now)
            {
                let first = MessageId { run: tracker.run, planned, number: number * batch };
                let (topic, born_ms) =
                    (&self.topics[number as usize % self.topics.len()], (start + now).wall_ms);
                let ids = (first.number..first.number + batch).map(|number| MessageId { number, ..first });
                let request = proto::SendRequest {
                    messages: ids.map(|id| message(topic, id, &content, born_ms)).collect(),
                };
                let client = &self.clients[number as usize % self.clients.len()];
                sends.push(async move { (first, client.call(request, workload.timeout).await) });
                stats.stall.start(planned);
                if let Some(delays) = stats.send_delay.as_mut().filter(|_| stats.meter.has_begun(planned)) {
                    histogram::record(delays, now - planned, 1);
                }
            }
            if sends.is_empty() && schedule.is_over(now) {
                break;
            }
            self.show(schedule.share_done(now));
            let due =
                schedule.deadline().filter(|_| sends.len() < workload.in_flight && !schedule.is_over(now));
            let (id, answers) = tokio::select! {
                Some(answered) = sends.next() => answered,
                () = sleep_until((start.instant + due.unwrap_or_default()).into()), if due.is_some() => continue,
            };
            let now = start.instant.elapsed();
            if let Err(refusal) = check(&answers?[0].status) {
                stats.count_refusal(now, || refusal.to_string());
                continue;
            }
            tracker.acknowledge(id.number..id.number + batch);
            stats.meter.count(now, batch);
            stats.meter.record(now, id.planned, batch);
            stats.stall.stop(now);
            if !sends.is_empty() {
                stats.stall.start(now);
            }
        }
        stats.count_unsent(&schedule, batch, start.instant.elapsed());
        Ok(result(start, cpu_before, stats))
    }

    /// Receives and acknowledges `total` messages, with `receivers` batches under way. The group's offsets must be at the first.
    pub async fn lease(&self, total: u64, receivers: usize, tracker: &mut Tracker) -> Result<LoadResult> {
        let mut routes = Vec::new();
        for topic in &self.topics {
            routes.push(self.queues(topic).await?);
        }
        let (cpu_before, start) = (thread::cpu_time(), Now::read());
        let (books, last_progress) =
            (RefCell::new((Stats::new(self.workload.window()), tracker)), Cell::new(start.instant));
        let receiver = async |index: usize| -> Result<()> {
            let (client, queues) = (&self.clients[index % self.clients.len()], &routes[index % routes.len()]);
            for queue in queues.iter().cycle().skip(index) {
                let asked_at = start.instant.elapsed();
                books.borrow_mut().0.stall.start(asked_at);
                let messages = self.receive_and_acknowledge(client, queue).await?;
                if messages.is_empty() {
                    ensure!(
                        last_progress.get().elapsed() < self.workload.timeout,
                        "{}",
                        self.workload.silence()
                    );
                    continue;
                }
                let ((stats, tracker), now) = (&mut *books.borrow_mut(), start.instant.elapsed());
                for message in &messages {
                    let (id, mut pair) =
                        (message.system_properties.as_ref().map_or("", |it| &it.message_id), Vec::new());
                    properties::push(&mut pair, properties::UNIQUE_KEY, id.as_bytes());
                    tracker.arrive(0, &pair, &message.body);
                    stats.pulled_bytes += message.body.len() as u64;
                }
                stats.meter.count(now, messages.len() as u64);
                stats.meter.record(now, asked_at, 1);
                stats.stall.stop(now);
                last_progress.set(Instant::now());
                self.show(stats.meter.messages as f64 / total as f64);
                if stats.meter.messages >= total {
                    break;
                }
            }
            Ok(())
        };
        // The first to end has seen the last message, and the others wait for more.
        let mut receivers: FuturesUnordered<_> = (0..receivers.max(routes.len())).map(receiver).collect();
        if total > 0 {
            receivers.next().await.transpose()?;
        }
        drop(receivers);
        Ok(result(start, cpu_before, books.into_inner().0))
    }

    async fn receive_and_acknowledge(
        &self,
        client: &Client,
        queue: &proto::MessageQueue,
    ) -> Result<Vec<proto::Message>> {
        let group = Resource::named(&self.workload.lease_group());
        let request = proto::ReceiveRequest {
            group: group.clone(),
            message_queue: Some(queue.clone()),
            filter_expression: Some(everything()),
            batch_size: self.workload.pull_size as i32,
            invisible_duration: Some(proto::duration(INVISIBLE)),
            long_polling_timeout: Some(proto::duration(POLL)),
            ..Default::default()
        };
        let answers = client.call(request, POLL + self.workload.timeout).await?;
        let status = answers.iter().find_map(|answer| answer.status.clone());
        if status.as_ref().is_none_or(|status| status.code() != Code::MessageNotFound) {
            check(&status).context("the broker refused a receive")?;
        }
        let messages: Vec<_> = answers.into_iter().filter_map(|answer| answer.message).collect();
        let acknowledgements =
            messages.iter().flat_map(|message| &message.system_properties).map(async |system| {
                let entry = proto::AckEntry {
                    message_id: system.message_id.clone(),
                    receipt_handle: system.receipt_handle().into(),
                };
                let request = proto::AckRequest {
                    group: group.clone(),
                    topic: queue.topic.clone(),
                    entries: vec![entry],
                };
                check(&client.call(request, self.workload.timeout).await?[0].status)
                    .context("the broker refused an acknowledgement")
            });
        try_join_all(acknowledgements).await?;
        Ok(messages)
    }

    async fn queues(&self, topic: &str) -> Result<Vec<proto::MessageQueue>> {
        // The broker only repeats the endpoints, and no answer of its is followed here.
        let addresses = vec![proto::Address { host: "127.0.0.1".into(), port: 1 }];
        let request = proto::QueryRouteRequest {
            topic: Resource::named(topic),
            endpoints: Some(proto::Endpoints { scheme: 1, addresses }),
        };
        let route = self.clients[0].call(request, self.workload.timeout).await?.swap_remove(0);
        check(&route.status).with_context(|| format!("cannot look up topic {topic}"))?;
        ensure!(!route.message_queues.is_empty(), "topic {topic} has no queues");
        Ok(route.message_queues)
    }

    fn consumer_settings(&self) -> proto::Settings {
        let entry = |topic: &String| proto::SubscriptionEntry {
            topic: Resource::named(topic),
            expression: Some(everything()),
        };
        let subscription = proto::Subscription {
            group: Resource::named(&self.workload.lease_group()),
            subscriptions: self.topics.iter().map(entry).collect(),
            ..Default::default()
        };
        proto::Settings {
            client_type: Some(ClientType::SimpleConsumer.into()),
            subscription: Some(subscription),
            ..Default::default()
        }
    }

    fn show(&self, share: f64) {
        let position = (share.min(1.0) * PROGRESS_STEPS as f64) as u64;
        if position != self.bar.position() {
            self.bar.set_position(position);
        }
    }
}

impl Client {
    async fn connect(
        endpoint: &str,
        security: &Security,
        settings: Option<proto::Settings>,
        wait: Duration,
    ) -> Result<Client> {
        let channel = Channel::connect(endpoint, security.trust.as_ref()).await?;
        let date = humantime::format_rfc3339_seconds(std::time::SystemTime::now())
            .to_string()
            .replace(['-', ':'], "");
        let mut headers = HeaderMap::new();
        headers.insert(CLIENT_ID_HEADER, format!("kerolox-bench@{:016x}", fastrand::u64(..)).try_into()?);
        headers.insert("x-mq-language", HeaderValue::from_static("RUST"));
        headers.insert("x-mq-protocol", HeaderValue::from_static("v2"));
        headers.insert("x-mq-client-version", HeaderValue::from_static("5.0.0"));
        headers.insert(DATE_HEADER, date.parse()?);
        if let Some((access_key, key)) = security.signer.as_ref().map(|signer| signer.account()) {
            headers.insert(AUTHORIZATION, signature::authorization(access_key, key, &date).try_into()?);
        }
        let mut client = Client { channel, headers, _telemetry: None };
        if settings.is_some() {
            let commands =
                stream::iter([TelemetryCommand { settings, ..Default::default() }]).chain(stream::pending());
            let mut answers =
                client.channel.telemetry(client.headers.clone(), commands).await.map_err(describe)?;
            check(&answers.message().await.map_err(describe)?.and_then(|answer| answer.status))?;
            client._telemetry = Some(answers);
        } else {
            // Whatever it answers, the other end speaks gRPC.
            client.call(proto::HeartbeatRequest { client_type: ClientType::Producer.into() }, wait).await?;
        }
        Ok(client)
    }

    async fn call<R: Rpc>(&self, request: R, wait: Duration) -> Result<Vec<R::Response>> {
        let mut headers = self.headers.clone();
        headers.insert("x-mq-request-id", format!("{:036x}", fastrand::u128(..)).try_into()?);
        headers.insert("grpc-timeout", format!("{}m", wait.as_millis().min(99_999_999)).try_into()?);
        match timeout(wait, self.channel.call(headers, request)).await {
            Ok(answers) => answers.map_err(describe),
            Err(_) => bail!(
                "the broker has left a call unanswered for {}: see its log, or raise --timeout",
                humantime::format_duration(wait)
            ),
        }
    }
}

/// The same message that a remoting load would send.
fn message(topic: &str, id: MessageId, content: &Content, born_ms: i64) -> proto::Message {
    let mut system = proto::SystemProperties {
        body_encoding: proto::Encoding::Identity.into(),
        message_type: MessageType::Normal.into(),
        born_timestamp: Some(proto::timestamp(born_ms)),
        born_host: "kerolox-bench".into(),
        ..Default::default()
    };
    let (mut encoded, mut user_properties) = (Vec::new(), Vec::new());
    content.push_properties(&mut encoded, id, Syntax::Plain);
    for (name, value) in properties::iter(&encoded) {
        let value = String::from_utf8_lossy(value).into_owned();
        match name {
            properties::UNIQUE_KEY => system.message_id = value,
            properties::TAGS => system.tag = Some(value),
            properties::KEYS => system.keys.push(value),
            properties::TIMER_DELAY_MS => {
                system.set_message_type(MessageType::Delay);
                system.delivery_timestamp =
                    value.parse().ok().map(|delay_ms: i64| proto::timestamp(born_ms + delay_ms));
            }
            b"WAIT" => {}
            _ => user_properties
                .push(proto::Property { name: String::from_utf8_lossy(name).into_owned(), value }),
        }
    }
    let body = Bytes::copy_from_slice(content.body(id.number));
    proto::Message {
        topic: Resource::named(topic),
        user_properties,
        system_properties: Some(system.into()),
        body,
    }
}

fn everything() -> proto::FilterExpression {
    proto::FilterExpression { kind: proto::FilterType::Tag.into(), expression: "*".into() }
}

fn check(status: &Option<Status>) -> Result<()> {
    match status {
        Some(status) if status.code() == Code::Ok => Ok(()),
        Some(Status { code, message }) => bail!("{} (code {code})", message.escape_debug()),
        None => bail!("the answer has no status"),
    }
}

fn describe(status: tonic::Status) -> anyhow::Error {
    anyhow!("a gRPC call has failed with {:?}: {}", status.code(), status.message().escape_debug())
}

fn result(start: Now, cpu_before: Option<Duration>, stats: Stats) -> LoadResult {
    let elapsed = start.instant.elapsed().max(Duration::from_micros(1));
    LoadResult {
        started_ms: start.wall_ms,
        elapsed,
        cores: thread::cores_since(cpu_before, elapsed),
        stats,
        deliveries: None,
        failovers: Vec::new(),
    }
}
