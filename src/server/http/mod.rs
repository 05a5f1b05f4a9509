//! The HTTP port: `/healthz`, `/readyz`, `/metrics` and the console. Nothing here changes anything.
//!
//! The health checks never ask for the token: they name no topic or group, and probes seldom have one.

mod access;
mod console;
mod metrics;
mod readiness;
mod snapshot;
mod stalls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use access::{Refusal, Visitor};
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use console::{Console, MESSAGES_PATH};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use readiness::Verdict;
use snapshot::SnapshotSource;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::listen::ports;
use super::listen::router::Destination;
use super::node::Node;
use super::watchdog::DISK_STALLED;
use crate::security::Source;

const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 16 << 10;
const HEAD_WAIT: Duration = Duration::from_secs(10);
/// Even if some text were not escaped, a page could run no script, load nothing and send nothing elsewhere.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'self'; frame-ancestors 'none'";
const HTML: &str = "text/html; charset=utf-8";

/// What the handlers of one connection share.
#[derive(Clone)]
struct Connection {
    source: Arc<SnapshotSource>,
    console: Arc<Console>,
    visitor: Visitor,
}

/// `name_server` is the address that this node's name server is bound to.
pub async fn serve(listener: TcpListener, node: Arc<Node>, name_server: Option<SocketAddr>) {
    let router = node.router.clone();
    let name_server = name_server.and_then(|bound| address_for_commands(bound, &node));
    let source = Arc::new(SnapshotSource::new(node));
    let console = Arc::new(Console::new(source.clone(), name_server));
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/messages", get(async || Redirect::permanent("messages/")))
        .fallback(get(page));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_WAIT).max_buf_size(HEAD_BYTES_MAX);
    ports::serve(listener, Arc::new(Semaphore::new(CONNECTIONS_MAX)), |socket, slot, _| {
        let (router, http, routes) = (router.clone(), http.clone(), routes.clone());
        let (source, console) = (source.clone(), console.clone());
        async move {
            if let Ok(peer) = socket.peer_addr()
                && let Some(stream) = router.acceptor.admit_either(socket).await
            {
                let visitor =
                    Visitor { source: Source::new(peer.ip(), stream.tls()), is_tls: stream.tls().is_some() };
                let service =
                    TowerToHyperService::new(routes.with_state(Connection { source, console, visitor }));
                let _ = http.serve_connection(TokioIo::new(stream), service).await;
            }
            drop(slot);
        }
    })
    .await
}

/// `None` if commands reach the name server without being told where it is.
fn address_for_commands(bound: SocketAddr, node: &Node) -> Option<String> {
    let address = match node.routes.local().address.rsplit_once(':') {
        Some(("0.0.0.0" | "[::]", _)) if bound.ip().is_unspecified() => format!("127.0.0.1:{}", bound.port()),
        Some((advertised, _)) if bound.ip().is_unspecified() => format!("{advertised}:{}", bound.port()),
        _ => bound.to_string(),
    };
    (address != "127.0.0.1:9876").then_some(address)
}

async fn page(
    State(Connection { source, console, visitor }): State<Connection>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let admitted = match uri.path() {
        MESSAGES_PATH => access::admit_to_messages(&source.node, &visitor, &headers),
        _ => access::check_token(&source.node, &headers).map(|()| None),
    };
    match admitted {
        Ok(signed_in) => {
            let account = signed_in.as_ref().map(|it| it.account.clone());
            let (status, page) = console.show(uri.path(), uri.query().unwrap_or_default(), account).await;
            respond(status, HTML, page)
        }
        Err(Refusal::NeedsToken) => ask_for_token(),
        Err(Refusal::NeedsAccount(error)) => {
            let page = respond(StatusCode::UNAUTHORIZED, HTML, console.refuse(uri.path(), &error).1);
            ([(header::WWW_AUTHENTICATE, r#"Basic realm="Kerolox account", charset="UTF-8""#)], page)
                .into_response()
        }
        Err(Refusal::Denied(error)) => {
            respond(StatusCode::FORBIDDEN, HTML, console.refuse(uri.path(), &error).1)
        }
    }
}

async fn metrics(State(Connection { source, .. }): State<Connection>, headers: HeaderMap) -> Response {
    if access::check_token(&source.node, &headers).is_err() {
        return ask_for_token();
    }
    match source.metrics(metrics::render).await {
        Ok(body) => respond(StatusCode::OK, metrics::CONTENT_TYPE, body),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")).into_response(),
    }
}

fn ask_for_token() -> Response {
    let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="Kerolox""#)];
    let advice = "give the token as a bearer token, or as the password of any user\n";
    (StatusCode::UNAUTHORIZED, challenge, advice).into_response()
}

fn respond(status: StatusCode, content_type: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (status, headers, body).into_response()
}

/// Fails only when this node cannot work, whatever the others do.
async fn health(State(Connection { source, .. }): State<Connection>) -> (StatusCode, String) {
    match failure(&source) {
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

/// Whether clients may come here, and whether a start or an update may go on to the next node.
async fn readiness(State(Connection { source, .. }): State<Connection>, uri: Uri) -> (StatusCode, String) {
    let verdict = match (failure(&source), &source.readiness) {
        (Some(cause), _) => Verdict::NotReady(cause),
        _ if source.node.watchdog.is_stopping() => Verdict::NotReady("this node is stopping".into()),
        (None, Some(in_cluster)) => in_cluster.borrow().clone(),
        (None, None) => Verdict::Ready("a standalone broker".into()),
    };
    match verdict {
        Verdict::Waiting(reason) if uri.query() == Some("strict") => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n"))
        }
        Verdict::Ready(reason) | Verdict::Waiting(reason) => (StatusCode::OK, format!("ok: {reason}\n")),
        Verdict::NotReady(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

fn failure(source: &SnapshotSource) -> Option<String> {
    if source.node.watchdog.is_disk_stalled() {
        return Some(DISK_STALLED.into());
    }
    let Destination::Shards(shared, _) = source.node.router.destination() else { return None };
    if let Some(cause) = shared.progress.failure() {
        return Some(cause.to_string());
    }
    source.stalled_shards.borrow().first().map(|shard| format!("shard {shard} has stalled"))
}
