//! `kerolox serve`: checks the machine, opens the ports and the log, and is the control thread.

pub(crate) mod config;
mod http;
mod listen;
mod node;
pub mod roles;

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use config::Config;
use config::options::Options;
use config::security::{self, SecurityConfig};
use listen::listeners::Listeners;
use listen::ports;
use listen::router::ClientRouter;
use node::Node;
use roles::member::RoleDriver;
use roles::primary::Primary;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};

use crate::cluster::controller::Controller;
use crate::cluster::election::Report;
use crate::cluster::routes::Routes;
use crate::cluster::values::Values;
use crate::log::{files, random_id};
use crate::remoting::name_server::NameServer;
use crate::runtime::disk::Disk;
use crate::runtime::host;
use crate::runtime::uring::UringDisk;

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
    host::check_io_uring()?;
    let mut stopping = watch_signals()?;

    security::check_exposure(&options)?;
    let Listeners { broker: broker_port, vip, name_server: name_port, http: http_port, peer: peer_port } =
        Listeners::bind(&options).await?;
    let bound = |port: &Option<TcpListener>| port.as_ref().and_then(|port| port.local_addr().ok());
    let (broker, namesrv, http) = (broker_port.local_addr()?, bound(&name_port), bound(&http_port));
    let config = Config::new(&options, broker, namesrv)?;
    let security = SecurityConfig::load(&options, &config)?;
    let Config { mut settings, local, name_servers, membership, connections_max, routes_max } = config;
    settings.accounts.clone_from(&security.accounts);

    let disk = UringDisk::open(&options.data_dir)?;
    if !disk.is_direct() {
        tracing::warn!(
            "this file system refuses O_DIRECT in blocks of 4 KiB: writes are buffered, with the same syncs"
        );
    }
    if membership.is_none() && disk.list()?.iter().any(|name| name == files::RAFT) {
        bail!(
            "{} belongs to a cluster: add --peers and --peer-listen. To leave the cluster for good, delete the file `{}` in it",
            options.data_dir.display(),
            files::RAFT
        );
    }
    let routes = Arc::new(Routes::new(local.clone(), routes_max));
    let router = ClientRouter::new(&local.address, security.acceptor.clone());
    let node = Arc::new(Node {
        disk: Arc::new(disk),
        data_dir: options.data_dir,
        settings,
        routes,
        name_servers,
        router,
        security,
    });
    let values = Arc::new(Values::open(node.disk.clone())?);
    let controller = match membership.as_ref().zip(node.security.peering.clone()) {
        Some((membership, peering)) => {
            let report = Report {
                address: membership.address.clone(),
                incarnation: random_id(),
                group: (!membership.is_witness).then_some(local.name),
                client_address: local.address,
                name_server: membership.name_server.clone(),
                ..Report::default()
            };
            let (peers, disk) = (membership.peers.clone(), node.disk.clone());
            Some(Controller::start(peering, peers, report, disk, values.clone()).await?)
        }
        None => None,
    };

    let slots = Arc::new(Semaphore::new(connections_max));
    let name_server =
        NameServer::new(node.routes.clone(), controller.clone(), node.security.accounts.clone(), values);
    let observed = controller.clone();
    let open_ports = || {
        tokio::spawn(node.router.clone().accept(broker_port, slots.clone()));
        if let Some((port, offer)) = vip {
            let serving = node.router.clone().accept(port, slots.clone());
            match offer {
                Some(offer) => tokio::spawn(offer.serve_until_asked(serving)),
                None => tokio::spawn(serving),
            };
        }
        tokio::spawn(node.router.clone().nudge_shards(slots.clone(), connections_max));
        name_port.map(|port| tokio::spawn(serve_names(port, slots, name_server, node.clone())));
        http_port.map(|port| tokio::spawn(http::serve(port, node.clone(), observed)));
        let [namesrv, http] =
            [namesrv, http].map(|address| address.map_or("off".into(), |it| it.to_string()));
        // Nobody may be listening, and that is no reason to stop.
        let _ = writeln!(std::io::stdout(), "kerolox ready broker={broker} namesrv={namesrv} http={http}");
    };
    if let Some(((membership, controller), port)) = membership.zip(controller).zip(peer_port) {
        let member = RoleDriver::new(node.clone(), controller.clone(), &membership, port, stopping);
        return tokio::select! {
            ended = member.run(open_ports) => ended,
            failure = controller.run() => Err(failure),
        };
    }
    let mut primary = Primary::start(&node, None).await?;
    primary.serve();
    open_ports();
    stopping.wait_for(Option::is_some).await?;
    primary.stop().await.1
}

/// Holds the time of the first SIGTERM or SIGINT.
fn watch_signals() -> anyhow::Result<watch::Receiver<Option<Instant>>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (stop, stopping) = watch::channel(None);
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        stop.send_replace(Some(Instant::now()));
        stop.closed().await;
    });
    Ok(stopping)
}

async fn serve_names(port: TcpListener, slots: Arc<Semaphore>, name_server: NameServer, node: Arc<Node>) {
    let name_server = Arc::new(name_server);
    let mut scan = tokio::time::interval(LIVENESS_SCAN);
    for connection in 0.. {
        tokio::select! {
            (stream, slot) = ports::accept(&port, &slots) => {
                let (name_server, acceptor) = (name_server.clone(), node.security.acceptor.clone());
                tokio::spawn(async move {
                    if let Some(stream) = acceptor.admit(stream).await {
                        name_server.serve(stream, connection).await;
                    }
                    drop(slot);
                });
            }
            _ = scan.tick() => node.routes.expire(Instant::now()),
        }
    }
}
