//! One request for a page: what it asks for, and where the page gets its figures.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::engine::api::{Question, Response};
use crate::metrics::Overview;
use crate::model::cluster_status::Role;
use crate::model::{ErrorKind, RequestError, Result, excerpt};
use crate::security::{Direction, Principal};
use crate::server::http::snapshot::{Serving, Snapshot, SnapshotSource};
use crate::server::listen::router::Destination;

/// The engine itself gives up on a read after 10 s.
const ANSWER_WAIT: Duration = Duration::from_secs(15);
const QUOTA_WAIT_MAX: Duration = Duration::from_millis(250);

/// What a page is drawn from.
pub struct Visit {
    pub snapshot: Arc<Snapshot>,
    pub query: Query,
    pub name_server: Option<String>,
    pub account: Option<Arc<Principal>>,
    pub source: Arc<SnapshotSource>,
    pub drawings: Arc<Semaphore>,
}

/// Asks the engine a question, and takes the fields of the one kind of response that it has.
macro_rules! ask {
    ($visit:expr, $question:expr, $response:pat => $fields:expr) => {
        $visit.ask($question).await.map(|response| match response {
            $response => $fields,
            _ => unreachable!("each question has one kind of response"),
        })
    };
}
pub(super) use ask;

impl Visit {
    /// Fails unless this node is a primary whose shards all answer.
    pub fn serving(&self) -> Result<&Serving> {
        self.snapshot.serving.as_ref().ok_or_else(|| self.not_serving())
    }

    pub fn overview(&self) -> Result<&Overview> {
        Ok(&self.serving()?.overview)
    }

    pub async fn ask(&self, question: Question) -> Result<Response> {
        self.serving()?;
        self.await_quota().await?;
        let answer = match self.source.node.router.destination() {
            Destination::Shards(shared, _) => shared.ask(question, self.account.clone()),
            _ => return Err(ErrorKind::Failed.because("this node has just stopped being the primary")),
        };
        match timeout(ANSWER_WAIT, answer).await {
            Ok(Ok(result)) => result,
            _ => Err(ErrorKind::Failed.because("the broker did not answer in time")),
        }
    }

    /// A long wait is refused, since it would keep other visitors from their searches.
    async fn await_quota(&self) -> Result<()> {
        let now = Instant::now();
        match self.account.as_ref().and_then(|account| account.wait_until(Direction::Out, now)) {
            Some(until) if until > now + QUOTA_WAIT_MAX => {
                return Err(ErrorKind::OverLimit
                    .because("this account has read as much as its quota allows: try again later"));
            }
            Some(until) => sleep(until - now).await,
            None => {}
        }
        Ok(())
    }

    /// Draws on another thread, because this one also runs the controller, whose timers are short.
    pub async fn draw<T: Send + 'static>(
        self,
        draw: impl FnOnce(&Visit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.drawings.clone().acquire_owned().await;
        let drawing = spawn_blocking(move || {
            let _turn = turn;
            draw(&self)
        });
        drawing.await.map_err(|error| ErrorKind::Failed.because(error.to_string()))?
    }

    fn not_serving(&self) -> RequestError {
        if self.snapshot.is_primary {
            return ErrorKind::Failed
                .because("the shards do not all answer, so there are no figures of topics and groups");
        }
        let groups = self.snapshot.cluster.iter().flat_map(|cluster| &cluster.groups);
        let mut members =
            groups.filter(|group| group.broker == self.snapshot.local.name).flat_map(|it| &it.members);
        let place = match members.find(|member| member.role == Role::Primary) {
            Some(primary) => format!("the node that serves clients at {}", primary.address),
            None => "the primary".into(),
        };
        ErrorKind::Failed.because(format!(
            "this node is not a primary. Topics, groups, messages and latencies are in the console of {place}"
        ))
    }
}

/// The parameters in a page's address.
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Query {
        Query(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }

    /// A parameter without the space that pasting leaves around it. A missing one is empty.
    pub fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value.trim())
    }

    /// `None` if the parameter is empty.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        match self.text(name) {
            "" => Ok(None),
            text => text.parse().map(Some).map_err(|_| {
                ErrorKind::Invalid
                    .because(format!("the {name} must be a whole number from 0 on, not {}", excerpt(text)))
            }),
        }
    }
}
