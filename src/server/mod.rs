//! `kerolox serve`: checks the machine, opens the log, starts the threads and is the control thread.

mod http;
pub mod options;
mod plan;
mod ports;
mod threads;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use options::Options;
use plan::Plan;
use threads::Threads;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::cluster::name_server::NameServer;
use crate::cluster::routes::Routes;
use crate::runtime::clock::Now;
use crate::runtime::executor::Nudge;
use crate::runtime::host;
use crate::runtime::uring::UringDisk;
use crate::shard::driver::Arrivals;
use crate::shard::{Engine, Shared};

const LIVENESS_SCAN: Duration = Duration::from_secs(5);

/// Serves until SIGTERM or SIGINT.
pub async fn serve(options: Options) -> anyhow::Result<()> {
    // A thread that died alone would leave the others waiting for it for ever.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    host::tune_allocator();
    host::check_io_uring()?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let broker_port = ports::bind(options.listen, "--listen")?;
    let name_port =
        options.namesrv_listen.0.map(|address| ports::bind(address, "--namesrv-listen")).transpose()?;
    let http_port = options.http_listen.0.map(|address| ports::bind(address, "--http-listen")).transpose()?;
    let Plan { settings, local, name_servers, connections_max, routes_max } =
        Plan::new(&options, broker_port.local_addr()?)?;
    let disk = UringDisk::open(&options.data_dir)?;
    if !disk.is_direct() {
        tracing::warn!("this file system refuses O_DIRECT: writes are buffered, with the same syncs");
    }
    let routes = Arc::new(Routes::new(local, routes_max));
    let engine = Engine::open(Arc::new(disk), settings, routes.clone(), &name_servers, Now::read)
        .with_context(|| format!("cannot open the log in {}", options.data_dir.display()))?;
    let threads = Threads::start(engine)?;
    let shared = threads.shared.clone();

    let address = |port: Option<&TcpListener>| {
        port.and_then(|port| port.local_addr().ok()).map_or("off".into(), |a| a.to_string())
    };
    let (broker, namesrv, http) =
        (address(Some(&broker_port)), address(name_port.as_ref()), address(http_port.as_ref()));
    let slots = Arc::new(Semaphore::new(connections_max));
    let mut tasks = JoinSet::new();
    tasks.spawn(deal_to_shards(broker_port, slots.clone(), shared.clone(), threads.arrivals.clone()));
    tokio::spawn(nudge_shards(connections_max, slots.clone(), threads.arrivals.clone()));
    name_port.map(|port| tasks.spawn(serve_names(port, slots, routes)));
    http_port.map(|port| tokio::spawn(http::serve(port, shared.clone())));
    tasks.extend(shared.announcer.tasks(&shared.bells[0]));
    // Nobody may be listening, and that is no reason to stop.
    let _ = writeln!(std::io::stdout(), "kerolox ready broker={broker} namesrv={namesrv} http={http}");

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    tasks.shutdown().await;
    shared.announcer.give_up();
    tokio::task::spawn_blocking(|| threads.stop()).await?
}

async fn deal_to_shards(
    port: TcpListener,
    slots: Arc<Semaphore>,
    shared: Arc<Shared>,
    arrivals: Vec<Arc<Arrivals>>,
) {
    for (arrivals, bell) in arrivals.iter().zip(&shared.bells).cycle() {
        let (stream, slot) = ports::accept(&port, &slots).await;
        if let Ok(stream) = stream.into_std() {
            arrivals.sockets.push((stream, slot));
            bell.ring();
        }
    }
}

async fn nudge_shards(connections_max: usize, slots: Arc<Semaphore>, shards: Vec<Arc<Arrivals>>) {
    loop {
        let is_crowded = connections_max - slots.available_permits() >= Nudge::SOCKETS;
        shards.iter().filter(|_| is_crowded).for_each(|shard| shard.nudge.send());
        tokio::time::sleep(Duration::from_millis(if is_crowded { 20 } else { 500 })).await;
    }
}

async fn serve_names(port: TcpListener, slots: Arc<Semaphore>, routes: Arc<Routes>) {
    let name_server = Arc::new(NameServer::new(routes.clone()));
    let mut scan = tokio::time::interval(LIVENESS_SCAN);
    for connection in 0.. {
        tokio::select! {
            (stream, slot) = ports::accept(&port, &slots) => {
                let name_server = name_server.clone();
                tokio::spawn(async move { (name_server.serve(stream, connection).await, drop(slot)) });
            }
            _ = scan.tick() => routes.expire(Instant::now()),
        }
    }
}
