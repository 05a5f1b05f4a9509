//! Asks the other brokers of a topic which readers they know on it.
//!
//! A consumer group that has been reading a topic on one broker must miss nothing on another that it finds late. Only
//! the first broker can tell that group from a new one. A Kerolox broker says since when it has known each reader (our
//! own 9009). Of a RocketMQ broker we can only learn who has offsets and who is online.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::announcer::SecuritySource;
use super::routes::Routes;
use crate::client::{Answer, Connection, Error};
use crate::model::Name;
use crate::model::group_status::KnownReader;
use crate::model::queue::QueueProgress;
use crate::model::route::{PRIMARY_ID, Route};
use crate::state::reader;
use crate::wire::admin::decode_table;
use crate::wire::code::{request, response};
use crate::wire::command::Command;

/// For one request. Asking a name server and then a broker fits in the 5 s that a consumer waits for its offset.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const QUESTIONS_AT_ONCE: usize = 32;
const CONNECTIONS_MAX: usize = 64;
/// Each group of a RocketMQ broker takes two requests.
const ROCKETMQ_GROUPS_MAX: usize = 1024;

pub struct ReaderQuery {
    pub topic: Name,
    /// `None` asks for all readers, because the topic has just been created here.
    pub reader: Option<Name>,
    pub reply: Box<dyn FnOnce(OtherReaders) + Send>,
}

/// What the other brokers have said.
#[derive(Debug, Default)]
pub struct OtherReaders {
    pub readers: Vec<KnownReader>,
    /// Why there may be more, such as a broker that did not answer.
    pub doubt: Option<String>,
}

/// Takes the engine's questions to the control thread. The asker bounds how many are open.
pub struct Neighbours {
    routes: Arc<Routes>,
    /// The outside name servers.
    name_servers: OnceLock<Vec<String>>,
    questions: mpsc::UnboundedSender<ReaderQuery>,
    receiver: Mutex<Option<mpsc::UnboundedReceiver<ReaderQuery>>>,
}

impl Neighbours {
    pub fn new(routes: Arc<Routes>) -> Neighbours {
        let (questions, receiver) = mpsc::unbounded_channel();
        Neighbours { routes, name_servers: OnceLock::new(), questions, receiver: Mutex::new(Some(receiver)) }
    }

    /// False if it is certain that no other broker has the topic.
    pub fn may_have(&self, topic: &str) -> bool {
        self.name_servers
            .get()
            .is_some_and(|outside| !outside.is_empty() || !self.registered(topic).is_empty())
    }

    pub fn ask(&self, question: ReaderQuery) {
        // The receiver goes only when the broker stops, and then nobody waits for the answer.
        let _ = self.questions.send(question);
    }

    /// Call once, before any client is served. The caller must answer the questions.
    pub fn open(&self, name_servers: Vec<String>) -> mpsc::UnboundedReceiver<ReaderQuery> {
        self.name_servers.get_or_init(|| name_servers);
        self.receiver.lock().expect("nothing panics under this lock").take().expect("it is opened once")
    }

    /// The task that answers the questions over the network.
    pub fn serve(
        self: &Arc<Self>,
        name_servers: Vec<String>,
        logins: SecuritySources,
    ) -> impl Future<Output = ()> + use<> {
        let mut questions = self.open(name_servers);
        let asker = Arc::new(Asker { neighbours: self.clone(), logins, connections: Mutex::default() });
        async move {
            let mut open = JoinSet::new();
            while let Some(ReaderQuery { topic, reader, reply }) = questions.recv().await {
                if open.len() >= QUESTIONS_AT_ONCE {
                    open.join_next().await;
                }
                let asker = asker.clone();
                open.spawn(async move { reply(asker.find(topic, reader).await) });
            }
        }
    }

    /// The other brokers of a topic that have registered with this node's own name server.
    fn registered(&self, topic: &str) -> BTreeMap<String, Option<String>> {
        self.others_in(self.routes.route(topic, [127, 0, 0, 1].into()).unwrap_or_default())
    }

    /// By name, with the address of its primary if it has one.
    fn others_in(&self, route: Route) -> BTreeMap<String, Option<String>> {
        let others = route.broker_datas.into_iter().filter(|it| it.broker_name != self.routes.local().name);
        others.map(|mut it| (it.broker_name, it.broker_addrs.remove(&PRIMARY_ID))).collect()
    }
}

/// The accounts and the TLS with which this broker registers, and therefore asks.
pub struct SecuritySources {
    pub to_peers: SecuritySource,
    pub to_outside: SecuritySource,
}

/// Which of the [`SecuritySources`] a connection uses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Login {
    Peer,
    Outside,
}

/// A broker or a name server, and how to reach it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Server {
    address: String,
    login: Login,
}

/// Makes the requests, and keeps its connections for the next question.
struct Asker {
    neighbours: Arc<Neighbours>,
    logins: SecuritySources,
    connections: Mutex<HashMap<Server, Arc<Connection>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupList {
    group_list: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OnlineGroup {
    message_model: String,
    connection_set: Vec<OnlineMember>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OnlineMember {
    client_id: String,
}

impl Asker {
    async fn find(self: Arc<Self>, topic: Name, name: Option<Name>) -> OtherReaders {
        let mut findings = OtherReaders::default();
        let registered = self.neighbours.registered(&topic);
        let mut brokers = registered.clone();
        match self.clone().outside_route(&topic).await {
            Ok(route) => brokers.extend(self.neighbours.others_in(route)),
            Err(error) => findings.doubt = Some(error.to_string()),
        }
        let mut answers = JoinSet::new();
        for (broker, address) in brokers {
            let Some(address) = address else {
                findings.doubt = Some(format!("broker {broker} has no primary"));
                continue;
            };
            let (asker, topic, name) = (self.clone(), topic.clone(), name.clone());
            let may_be_peer = registered.contains_key(&broker);
            answers.spawn(async move {
                // The nodes of our own cluster take the account that comes with the peer secret.
                let mut server = Server { address, login: Login::Peer };
                if may_be_peer {
                    match asker.ask_broker(&server, &topic, name.as_deref()).await {
                        Ok(readers) => return Ok(readers),
                        Err(error @ Error::Timeout(_)) => return Err(error),
                        Err(_) => {}
                    }
                }
                server.login = Login::Outside;
                asker.ask_broker(&server, &topic, name.as_deref()).await
            });
        }
        for answer in answers.join_all().await {
            match answer {
                Ok(readers) => findings.readers.extend(readers),
                Err(error) => findings.doubt = Some(error.to_string()),
            }
        }
        findings
    }

    /// The brokers that any outside name server has for the topic. It fails only if none of them answers.
    async fn outside_route(self: Arc<Self>, topic: &Name) -> Result<Route, Error> {
        let mut answers = JoinSet::new();
        for address in self.neighbours.name_servers.get().into_iter().flatten() {
            let (asker, topic) = (self.clone(), topic.clone());
            let server = Server { address: address.clone(), login: Login::Outside };
            answers.spawn(async move {
                match asker
                    .call(&server, request::ROUTE, |command| command.text("topic", &topic).finish())
                    .await
                {
                    Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Ok(Route::default()),
                    answer => answer?.json::<Route>(),
                }
            });
        }
        let (mut merged, mut failure, mut is_answered) = (Route::default(), None, false);
        for answer in answers.join_all().await {
            match answer {
                Ok(route) => {
                    merged.broker_datas.extend(route.broker_datas);
                    is_answered = true;
                }
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| !is_answered).map_or(Ok(merged), Err)
    }

    async fn ask_broker(
        &self,
        server: &Server,
        topic: &str,
        name: Option<&str>,
    ) -> Result<Vec<KnownReader>, Error> {
        let finish =
            |command: Command<'_>| command.text("topic", topic).text("reader", name.unwrap_or("")).finish();
        match self.call(server, request::TOPIC_READERS, finish).await {
            Err(error) if error.has_code(response::TOPIC_NOT_EXIST) => Ok(Vec::new()),
            // RocketMQ has no such request, so it cannot say since when it has known a broadcast member.
            Err(error) if name.is_some_and(reader::is_member) => Err(error),
            Err(error) if error.code().is_some() => self.ask_rocketmq(server, topic, name).await,
            answer => answer?.json(),
        }
    }

    async fn ask_rocketmq(
        &self,
        server: &Server,
        topic: &str,
        only: Option<&str>,
    ) -> Result<Vec<KnownReader>, Error> {
        // These are the groups that are online on the topic, and those that have offsets in it.
        let listed =
            self.call(server, request::TOPIC_GROUPS, |command| command.text("topic", topic).finish());
        let mut groups = listed.await?.json::<GroupList>()?.group_list;
        groups.retain(|group| only.is_none_or(|only| only == group));
        let mut names = Vec::new();
        for group in groups.into_iter().take(ROCKETMQ_GROUPS_MAX) {
            match self.online_group(server, &group).await? {
                Some(online) if online.message_model == "BROADCASTING" => {
                    let members =
                        online.connection_set.iter().map(|it| reader::of_member(&group, &it.client_id));
                    names.extend(members.map(|name| name.to_string()));
                }
                // A new group's first heartbeat reaches all the brokers at once.
                Some(_) if only.is_some() && !self.has_consumed(server, topic, &group).await? => {}
                _ => names.push(group),
            }
        }
        Ok(names
            .into_iter()
            .map(|reader| KnownReader { reader, age_ms: None, filters: Vec::new() })
            .collect())
    }

    async fn online_group(&self, server: &Server, group: &str) -> Result<Option<OnlineGroup>, Error> {
        let finish = |command: Command<'_>| command.text("consumerGroup", group).finish();
        match self.call(server, request::CONSUMER_CONNECTIONS, finish).await {
            Err(error) if error.has_code(response::CONSUMER_NOT_ONLINE) => Ok(None),
            answer => answer?.json().map(Some),
        }
    }

    async fn has_consumed(&self, server: &Server, topic: &str, group: &str) -> Result<bool, Error> {
        let finish =
            |command: Command<'_>| command.text("consumerGroup", group).text("topic", topic).finish();
        let answer = self.call(server, request::GROUP_PROGRESS, finish).await?;
        let rows = decode_table::<QueueProgress>(&answer.body, "offsetTable");
        let rows = rows.ok_or_else(|| Error::Malformed("a group's progress".into()))?;
        Ok(rows.iter().any(|(_, progress)| progress.consumer_offset > 0))
    }

    /// An answer with an error code is an `Err` too.
    async fn call(
        &self,
        server: &Server,
        code: i32,
        finish: impl FnOnce(Command<'_>),
    ) -> Result<Answer, Error> {
        let exchange = async { self.connection(server).await?.call(code, finish).await };
        let answer =
            timeout(ANSWER_WITHIN, exchange).await.unwrap_or(Err(Error::Timeout(server.address.clone())));
        if answer.is_err() {
            self.connections().remove(server);
        }
        answer?.success()
    }

    async fn connection(&self, server: &Server) -> Result<Arc<Connection>, Error> {
        if let Some(open) = self.connections().get(server).filter(|open| !open.is_closed()) {
            return Ok(open.clone());
        }
        let login = match server.login {
            Login::Peer => &self.logins.to_peers,
            Login::Outside => &self.logins.to_outside,
        };
        let connection = Arc::new(Connection::open(&server.address, &login(0)).await?);
        let mut connections = self.connections();
        connections.retain(|_, open| !open.is_closed());
        if connections.len() < CONNECTIONS_MAX {
            connections.insert(server.clone(), connection.clone());
        }
        Ok(connection)
    }

    fn connections(&self) -> std::sync::MutexGuard<'_, HashMap<Server, Arc<Connection>>> {
        self.connections.lock().expect("nothing panics under this lock")
    }
}
