//! `kerolox serve`: checks the machine, opens the ports and the log, and is the control thread.
//!
//! Each of its parts imports only from those after it: `http` and `roles`, `node`, `watchdog`, `listen`, `config`.

pub(crate) mod config;
mod driver;
mod http;
mod listen;
mod node;
pub mod roles;
mod watchdog;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use config::options::Options;
use config::{Config, security};
use listen::listeners::Listeners;
use listen::ports;
use node::Node;
use roles::member::RoleDriver;
use roles::primary::Primary;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use watchdog::Watchdog;

use crate::remoting::name_server::NameServer;
use crate::runtime::host;

const LIVENESS_SCAN: Duration = Duration::from_secs(5);

/// Serves until SIGTERM or SIGINT.
pub(crate) async fn serve(options: Options) -> anyhow::Result<()> {
    // A thread that died alone would leave the others waiting for it for ever.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    host::tune_allocator();
    let watchdog = Watchdog::start()?;

    security::check_exposure(&options)?;
    let Listeners {
        broker: broker_port,
        vip,
        grpc: grpc_port,
        name_server: name_port,
        http: http_port,
        peer: peer_port,
    } = Listeners::bind(&options).await?;
    let bound = |port: &Option<TcpListener>| port.as_ref().and_then(|port| port.local_addr().ok());
    let (broker, namesrv, http) = (broker_port.local_addr()?, bound(&name_port), bound(&http_port));
    let node = Node::open(Config::new(options, broker, namesrv).await?, watchdog.clone()).await?;

    let slots = Arc::new(Semaphore::new(node.config.connections_max));
    let open_ports = || {
        watchdog.expect_orderly_stop(node.config.options.relay_grace);
        tokio::spawn(node.router.clone().serve(broker_port, slots.clone()));
        if let Some((port, offer)) = vip {
            let serving = node.router.clone().serve(port, slots.clone());
            match offer {
                Some(offer) => tokio::spawn(offer.serve_until_asked(serving)),
                None => tokio::spawn(serving),
            };
        }
        if let Some(port) = grpc_port {
            tracing::info!(
                "gRPC clients are served at {}",
                port.local_addr().map_or(String::new(), |it| it.to_string())
            );
            tokio::spawn(node.router.clone().serve_grpc(port, slots.clone()));
        }
        if let Some(port) = name_port {
            tokio::spawn(serve_names(port, slots, node.clone()));
        }
        if let Some(port) = http_port {
            tokio::spawn(http::serve(port, node.clone(), namesrv));
        }
        let [namesrv, http] =
            [namesrv, http].map(|address| address.map_or("off".into(), |it| it.to_string()));
        // Standard output may be closed, which is no reason to stop.
        let _ = writeln!(std::io::stdout(), "kerolox ready broker={broker} namesrv={namesrv} http={http}");
    };
    let ended = run_roles(&node, peer_port, open_ports).await;
    if let Some(gateway) = &node.router.gateway {
        gateway.close().await;
    }
    ended
}

/// Serves as a member of a cluster or as a standalone broker. `open_ports` is called once the log has opened.
async fn run_roles(
    node: &Arc<Node>,
    peer_port: Option<TcpListener>,
    open_ports: impl FnOnce(),
) -> anyhow::Result<()> {
    if let (Some(controller), Some(port)) = (&node.controller, peer_port) {
        let roles = RoleDriver::new(node.clone(), controller.clone(), port);
        return tokio::select! {
            ended = roles.run(open_ports) => ended,
            failure = controller.clone().run() => Err(failure),
        };
    }
    let mut primary = Primary::start(node, None).await?;
    primary.serve();
    open_ports();
    node.watchdog.stop_requested().await;
    let (_route_guard, mut stopping) = primary.stop();
    tokio::select! {
        stopped = stopping.finish() => stopped,
        () = node.watchdog.disk_stalled() => stopping.give_up().await,
    }
}

/// Serves the name server's port, and drops the routes of brokers that have fallen silent.
async fn serve_names(port: TcpListener, slots: Arc<Semaphore>, node: Arc<Node>) {
    let (routes, accounts) = (node.routes.clone(), node.security.accounts.clone());
    let name_server =
        NameServer::new(routes.clone(), node.controller.clone(), accounts.clone(), node.values.clone());
    let name_server = Arc::new(name_server);
    tokio::spawn(ports::serve(port, slots, move |socket, slot, number| {
        let (name_server, router) = (name_server.clone(), node.router.clone());
        async move {
            if let Some((stream, _)) = router.acceptor.admit(socket).await {
                name_server.serve(stream, number).await;
            }
            drop(slot);
        }
    }));
    loop {
        tokio::time::sleep(LIVENESS_SCAN).await;
        routes.expire(Instant::now());
        accounts.iter().for_each(|directory| directory.expire(Instant::now()));
    }
}
