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

use super::ports::accept;
use crate::shard::Shared;

const CONNECTIONS_MAX: usize = 64;
const HEAD_BYTES_MAX: usize = 16 << 10;
const HEAD_WAIT: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let routes =
        Router::new().route("/healthz", get(health)).route("/readyz", get(readiness)).with_state(shared);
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
async fn health(State(shared): State<Arc<Shared>>) -> (StatusCode, String) {
    match shared.progress.failure() {
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("the log has failed: {cause}\n")),
        None => (StatusCode::OK, "ok\n".into()),
    }
}

async fn readiness(State(shared): State<Arc<Shared>>) -> (StatusCode, String) {
    if shared.is_stopping() {
        return (StatusCode::SERVICE_UNAVAILABLE, "stopping\n".into());
    }
    health(State(shared)).await
}
