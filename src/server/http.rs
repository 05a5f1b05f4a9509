//! The HTTP port: `/healthz` and `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::clients::{Clients, Destination};
use super::ports::accept;

const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 16 << 10;
const HEAD_WAIT: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, clients: Arc<Clients>) {
    let routes =
        Router::new().route("/healthz", get(health)).route("/readyz", get(readiness)).with_state(clients);
    let slots = Arc::new(Semaphore::new(CONNECTIONS_MAX));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_WAIT).max_buf_size(HEAD_BYTES_MAX);
    loop {
        let (stream, slot) = accept(&listener, &slots).await;
        let connection =
            http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move { (connection.await, drop(slot)) });
    }
}

/// Fails only when a restart is the remedy.
async fn health(State(clients): State<Arc<Clients>>) -> (StatusCode, String) {
    match &*clients.destination.borrow() {
        Destination::Shards(shared, _) if let Some(cause) = shared.progress.failure() => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"))
        }
        _ => (StatusCode::OK, "ok\n".into()),
    }
}

/// Whether a client that connects here is served, by this node or through it.
async fn readiness(State(clients): State<Arc<Clients>>) -> (StatusCode, String) {
    if matches!(*clients.destination.borrow(), Destination::Nowhere) {
        return (StatusCode::SERVICE_UNAVAILABLE, "no primary serves through this node\n".into());
    }
    health(State(clients)).await
}
