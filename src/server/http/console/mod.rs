//! The console: pages that show this node and its broker. It changes nothing, and shows the command for each action.
//!
//! The pages are plain HTML with no script. `maud` escapes all text, so a name or a body that a client has chosen cannot
//! become markup. Each page is a function that takes a [`Visit`], asks the engine for what it needs, and draws that.

// The pages.
mod cluster;
mod group;
mod latency;
mod lists;
mod messages;
mod overview;
mod topic;

// What they work out.
mod findings;
mod history;
mod lag;
mod lag_words;

// What they are made of.
mod layout;
mod listing;
mod visit;
mod widgets;

use std::sync::Arc;

use axum::http::StatusCode;
use history::History;
use layout::{Page, Tab};
use maud::html;
use tokio::sync::Semaphore;
use visit::{Query, Visit};

use super::snapshot::SnapshotSource;
use crate::model::{ErrorKind, RequestError, Result, excerpt};
use crate::security::Principal;

/// The pages under this path show messages, and need the right to read them.
pub const MESSAGES_PATH: &str = "/messages/";
/// Drawing a list of 100,000 topics takes a core for some milliseconds, and a search holds messages of several megabytes.
const DRAWINGS_MAX: usize = 2;
const SEARCHES_MAX: usize = 2;

/// What the console keeps between requests.
pub struct Console {
    source: Arc<SnapshotSource>,
    history: History,
    /// The address that the commands on the pages are given, unless it is the default.
    name_server: Option<String>,
    drawings: Arc<Semaphore>,
    searches: Semaphore,
}

impl Console {
    pub fn new(source: Arc<SnapshotSource>, name_server: Option<String>) -> Console {
        Console {
            history: History::start(source.clone()),
            source,
            name_server,
            drawings: Arc::new(Semaphore::new(DRAWINGS_MAX)),
            searches: Semaphore::new(SEARCHES_MAX),
        }
    }

    /// `account` has signed in to read messages. Without one, no right is checked.
    pub async fn show(
        &self,
        path: &str,
        query: &str,
        account: Option<Arc<Principal>>,
    ) -> (StatusCode, String) {
        match self.draw(path, query, account).await {
            Ok(page) => (StatusCode::OK, self.frame(path, page)),
            Err(error) => self.refuse(path, &error),
        }
    }

    /// A page that says why there is nothing to show.
    pub fn refuse(&self, path: &str, error: &RequestError) -> (StatusCode, String) {
        let (status, title) = match error.kind {
            ErrorKind::NoSuchTopic | ErrorKind::NoSuchGroup | ErrorKind::NotFound => {
                (StatusCode::NOT_FOUND, "Not found")
            }
            ErrorKind::Denied => (StatusCode::FORBIDDEN, "Not allowed"),
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "Not understood"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "Not available"),
        };
        let body = html! { h1 { (title) } p #error { (widgets::sentence(&error.remark)) } };
        (status, self.frame(path, Page::new(Tab::None, title, body)))
    }

    async fn draw(&self, path: &str, query: &str, account: Option<Arc<Principal>>) -> Result<Page> {
        let snapshot =
            self.source.recent().await.map_err(|error| ErrorKind::Failed.because(format!("{error:#}")))?;
        let visit = Visit {
            snapshot,
            query: Query::parse(query),
            name_server: self.name_server.clone(),
            account,
            source: self.source.clone(),
            drawings: self.drawings.clone(),
        };
        match path {
            "/" => overview::page(visit, self.history.samples()).await,
            "/topics" => visit.draw(lists::topics).await,
            "/topic" => topic::page(visit).await,
            "/groups" => visit.draw(lists::groups).await,
            "/group" => group::page(visit, self.history.marks()).await,
            "/latency" => visit.draw(latency::page).await,
            "/cluster" => visit.draw(cluster::page).await,
            MESSAGES_PATH => {
                let _turn = self.searches.acquire().await;
                messages::page(visit).await
            }
            _ => Err(ErrorKind::NotFound.because(format!("there is no page {}", excerpt(path)))),
        }
    }

    fn frame(&self, path: &str, page: Page) -> String {
        layout::frame(page, self.source.node.routes.local(), path)
    }
}
