//! Answers the name server's requests on one connection.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::cluster::controller::Controller;
use crate::cluster::routes::{Registration, Routes};
use crate::cluster::values::Values;
use crate::model::route::{LogEpoch, PRIMARY_ID};
use crate::model::{ErrorKind, RequestError};
use crate::net::Stream;
use crate::security::Accounts;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::frame::{FRAME_BYTES_MAX, Prefix};
use crate::wire::header::{Fields, Header};
use crate::wire::json_body;
use crate::wire::route::{RegistrationBody, TopicList, unquote_broker_ids};

const IDLE_MAX: Duration = Duration::from_secs(120);
/// For the rest of a frame to arrive, or for an answer to be taken.
const TRANSFER_MAX: Duration = Duration::from_secs(10);
const LIVENESS_MS_DEFAULT: u32 = 120_000;
/// A connection may hold this much without drawing on the shared allowance. Route lookups need no more.
const FREE_BYTES: usize = 4096;
const NAME_BYTES_MAX: usize = 255;
/// From this version (4.9.4) on, clients get standard JSON.
const VERSION_QUOTED_IDS: i32 = 401;

pub struct NameServer {
    routes: Arc<Routes>,
    /// `None` on a standalone broker.
    controller: Option<Arc<Controller>>,
    /// `None` lets everyone do everything.
    accounts: Option<Arc<ArcSwap<Accounts>>>,
    /// Bytes of large requests and answers, over all connections.
    allowance: Semaphore,
    values: Arc<Values>,
}

impl NameServer {
    pub fn new(
        routes: Arc<Routes>,
        controller: Option<Arc<Controller>>,
        accounts: Option<Arc<ArcSwap<Accounts>>>,
        values: Arc<Values>,
    ) -> NameServer {
        let allowance = Semaphore::new(FRAME_BYTES_MAX + FREE_BYTES);
        NameServer { routes, controller, accounts, allowance, values }
    }

    /// Serves a connection until it ends, and then drops the brokers that registered through it.
    pub async fn serve(&self, mut stream: Stream, connection: u64) {
        if let Err(error) = self.converse(&mut stream, connection).await {
            tracing::debug!(%error, peer = ?stream.socket().peer_addr().ok(), "closed a name server connection");
        }
        self.routes.drop_connection(connection);
    }

    async fn converse(&self, stream: &mut Stream, connection: u64) -> io::Result<()> {
        let reached_on = stream.socket().local_addr()?.ip().to_canonical();
        let mut unlogged = Some(stream.socket().peer_addr()?);
        while timeout(IDLE_MAX, stream.has_input()).await?? {
            let mut answer = Vec::new();
            {
                let (prefix, frame, _held) = timeout(TRANSFER_MAX, self.read_frame(stream)).await??;
                let mut header = Header::default();
                match header.decode(prefix, &frame) {
                    Ok(()) if header.is_response() => {}
                    Ok(()) => {
                        let body = &frame[prefix.header_end..];
                        let handled = match self.admit(&header, body, &mut unlogged) {
                            Ok(()) => self.handle(&header, body, connection, reached_on, &mut answer).await,
                            denied => denied,
                        };
                        if let Err(error) = handled {
                            // The handler may have begun its answer.
                            answer.clear();
                            Command::refusal(&mut answer, &error, header.opaque);
                        }
                        header.answer_to().is_none().then(|| answer.clear());
                    }
                    Err(error) => match error.opaque {
                        Some(opaque) => Command::refusal(
                            &mut answer,
                            &ErrorKind::Invalid.because(error.to_string()),
                            opaque,
                        ),
                        None => return Err(io::Error::other(error)),
                    },
                }
            }
            let _held = self.draw(answer.len().saturating_sub(FREE_BYTES))?;
            timeout(TRANSFER_MAX, stream.write_all(&answer)).await??;
            // A stock client tries another name server only when its connection ends.
            if self.controller.as_ref().is_some_and(|controller| controller.is_cut_off()) {
                break;
            }
        }
        Ok(())
    }

    /// Charges for the bytes as they arrive, not for the size that the frame declares.
    async fn read_frame(&self, stream: &mut Stream) -> io::Result<(Prefix, Vec<u8>, SemaphorePermit<'_>)> {
        let (mut frame, mut held) = (Vec::new(), self.draw(0)?);
        loop {
            let prefix = Prefix::decode(&frame).map_err(io::Error::other)?;
            let (have, wanted) = (frame.len(), prefix.map_or(frame.len() + 4, |prefix| prefix.frame_end));
            if let Some(prefix) = prefix.filter(|_| have == wanted) {
                return Ok((prefix, frame, held));
            }
            let next = wanted.min(FREE_BYTES.max(2 * have));
            held.merge(self.draw(next.saturating_sub(FREE_BYTES) - held.num_permits())?);
            frame.resize(next, 0);
            stream.read_exact(&mut frame[have..]).await?;
        }
    }

    fn draw(&self, bytes: usize) -> io::Result<SemaphorePermit<'_>> {
        let drawn = self.allowance.try_acquire_many(bytes.try_into().unwrap_or(u32::MAX));
        drawn.map_err(|_| io::Error::other("too many large frames are in transit"))
    }

    /// Only a connection's first denial is logged, which takes its address out of `unlogged`.
    fn admit(
        &self,
        header: &Header,
        body: &[u8],
        unlogged: &mut Option<SocketAddr>,
    ) -> Result<(), RequestError> {
        let Some(accounts) = &self.accounts else { return Ok(()) };
        accounts.load().admit(header, body).map(drop).inspect_err(|error| {
            if let Some(peer) = unlogged.take() {
                tracing::warn!(%peer, request = header.code, cause = %error.remark, "denied a request");
            }
        })
    }

    /// Each request needs a rule in [`crate::security`] too.
    async fn handle(
        &self,
        header: &Header,
        body: &[u8],
        connection: u64,
        reached_on: IpAddr,
        out: &mut Vec<u8>,
    ) -> Result<(), RequestError> {
        let (routes, fields) = (&self.routes, &header.fields);
        let success = |out| Command::answer(out, response::SUCCESS, header.opaque);
        match header.code {
            request::ROUTE => {
                let topic = fields.field("topic").text()?;
                let route = routes.route(topic, reached_on).ok_or_else(|| RequestError::no_topic(topic))?;
                if header.version >= VERSION_QUOTED_IDS
                    || fields.field("acceptStandardJsonOnly").flag_or(false)?
                {
                    success(out).json(&route);
                } else {
                    let json = serde_json::to_string(&route).expect("a route is plain data");
                    success(out).body(unquote_broker_ids(&json).as_bytes());
                }
            }
            request::CLUSTER_INFO => {
                let json =
                    serde_json::to_string(&routes.cluster_info(reached_on)).expect("a cluster is plain data");
                success(out).body(unquote_broker_ids(&json).as_bytes());
            }
            request::TOPIC_LIST | request::CLUSTER_TOPICS => {
                let cluster =
                    (header.code == request::CLUSTER_TOPICS).then(|| fields.field("cluster").text());
                success(out)
                    .json(&TopicList { topic_list: routes.tables().topic_names(cluster.transpose()?) });
            }
            request::ROUTED_SYSTEM_TOPICS => {
                // There is a route for each cluster and broker. Tools ask the broker at this address for the rest.
                let info = routes.cluster_info(reached_on);
                let names: Vec<_> =
                    info.cluster_addr_table.keys().chain(info.broker_addr_table.keys()).collect();
                let address = info.broker_addr_table.values().find_map(|it| it.broker_addrs.get(&PRIMARY_ID));
                success(out).json(&serde_json::json!({ "topicList": names, "brokerAddr": address }));
            }
            request::PUT_VALUE | request::GET_VALUE | request::DELETE_VALUE => {
                match self.values.handle(header.code, fields).await? {
                    Some(value) => success(out).text("value", &value).finish(),
                    None => success(out).finish(),
                }
            }
            request::REGISTER_BROKER => {
                let registration = decode_registration(fields, body, connection)?;
                routes.register(&registration)?;
                match routes.tables().primary(&registration.name).filter(|_| registration.id != PRIMARY_ID) {
                    Some(primary) => success(out).text("masterAddr", primary).finish(),
                    None => success(out).finish(),
                }
            }
            request::UNREGISTER_BROKER => {
                routes.unregister(fields.field("brokerAddr").text()?);
                success(out).finish();
            }
            request::DELETE_ROUTE => {
                let cluster = fields.field("clusterName").value.filter(|cluster| !cluster.is_empty());
                routes.delete_topic(fields.field("topic").text()?, cluster);
                success(out).finish();
            }
            request::CLUSTER_STATUS | request::HAND_OVER | request::REPLACE_VOTER => {
                let standalone = || ErrorKind::Unsupported.because("this broker is not in a cluster");
                let controller = self.controller.as_ref().ok_or_else(standalone)?;
                if header.code == request::HAND_OVER {
                    controller.hand_over(fields.field("brokerName").text()?).await?;
                } else if header.code == request::REPLACE_VOTER {
                    controller
                        .replace_voter(fields.field("old").text()?, fields.field("new").text()?)
                        .await?;
                }
                success(out).json(&controller.status());
            }
            other => return Err(crate::wire::code::unsupported(other)),
        }
        Ok(())
    }
}

fn decode_registration(fields: &Fields, body: &[u8], connection: u64) -> Result<Registration, RequestError> {
    if fields.field("compressed").flag_or(false)? {
        return Err(ErrorKind::Failed
            .because("compressed registrations are not supported: set compressedRegister=false"));
    }
    let checksum: u32 = fields.field("bodyCrc32").number_or(0)?;
    if checksum != 0 && checksum != crc32fast::hash(body) & 0x7FFF_FFFF {
        return Err(ErrorKind::Failed.because("the registration's body fails its checksum"));
    }
    let body: RegistrationBody =
        if body.is_empty() { Default::default() } else { json_body("registration", body)? };
    let short = |what: &str, name: &str| match name.len() {
        1..=NAME_BYTES_MAX => Ok(name.to_owned()),
        _ => Err(ErrorKind::Invalid.because(format!("{what} takes 1 to {NAME_BYTES_MAX} bytes"))),
    };
    let name = |field| short(field, fields.field(field).text()?);
    let topics = body.topic_config_serialize_wrapper.topic_config_table.into_values();
    let topics = topics.map(|config| Ok((short("a topic's name", &config.topic_name)?, config.queues())));
    let liveness_ms = fields.field("heartbeatTimeoutMillis").number_or(LIVENESS_MS_DEFAULT)?;
    let (log_id, epoch) = (fields.field("keroloxLogId"), fields.field("keroloxEpoch"));
    let log_epoch = if log_id.value.is_some() {
        Some(LogEpoch { log_id: log_id.number()?, epoch: epoch.number()? })
    } else {
        None
    };
    Ok(Registration {
        cluster: name("clusterName")?,
        name: name("brokerName")?,
        id: fields.field("brokerId").number()?,
        address: name("brokerAddr")?,
        log_epoch,
        is_complete: fields.field("keroloxComplete").flag_or(false)?,
        topics: topics.collect::<Result<_, RequestError>>()?,
        connection,
        expires: Instant::now() + Duration::from_millis(liveness_ms.into()),
    })
}
