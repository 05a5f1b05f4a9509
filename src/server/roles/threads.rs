//! Gives each part of the engine a thread, and stops them in the order that loses nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};

use super::links::ReplicaSockets;
use super::peer_port::LinkSink;
use crate::engine::{Engine, Shared};
use crate::flush::Failure;
use crate::runtime::host::{self, Core};
use crate::runtime::{Doorbell, Now};
use crate::server::driver::{Arrivals, Driver, Frontends};

/// The threads of one open log: the shards, the flush core, the allocator, the archiver and the offloader.
pub struct Threads {
    pub shared: Arc<Shared>,
    /// One for each shard.
    pub arrivals: Vec<Arc<Arrivals>>,
    pub link_sink: LinkSink,
    shards: Vec<JoinHandle<()>>,
    /// The other threads, each with the flag that stops it and the bell that wakes it. They stop in this order, with the
    /// flush core first, so that the allocator's last mark covers its last sync.
    others: Vec<(Arc<AtomicBool>, Arc<Doorbell>, JoinHandle<()>)>,
}

impl Threads {
    pub fn start(engine: Engine<Frontends>) -> Result<Threads> {
        let Engine { shared, shards, mut flush_core, mut allocator, mut archiver, offloader } = engine;
        // The shards and the flush core are the busy threads.
        let mut cores = Core::for_threads(shards.len() + 1).into_iter();
        let mut threads = Threads {
            shared: shared.clone(),
            arrivals: Vec::new(),
            link_sink: LinkSink { sockets: Arc::default(), bell: shared.progress.bell.clone() },
            shards: Vec::new(),
            others: Vec::new(),
        };
        for (index, shard) in shards.into_iter().enumerate() {
            let arrivals =
                Arc::new(Arrivals { bridge: shard.frontend.grpc.bridge.clone(), ..Arrivals::default() });
            threads.arrivals.push(arrivals.clone());
            let core = cores.next();
            let driver = Driver::new(shard, arrivals, core.is_some())
                .with_context(|| format!("cannot start shard {index}"))?;
            threads.shards.push(spawn(&format!("shard-{index}"), core, move || driver.run())?);
        }

        let (log, sink) = (&shared.log, threads.link_sink.clone());
        threads.add("flush", cores.next(), &shared.progress.bell, move |stop, _| {
            let mut sockets = ReplicaSockets::default();
            while !stop.load(SeqCst) {
                sockets.step(&mut flush_core, &sink);
            }
            while flush_core.step(Instant::now()) {}
        })?;
        threads.add("allocator", None, &log.allocator_bell, move |stop, bell| {
            while !stop.load(SeqCst) {
                bell.wait(Some(allocator.step(Instant::now())));
            }
            if let Err(error) = allocator.write_mark() {
                tracing::error!(%error, "cannot write the mark");
            }
        })?;
        threads.add("archiver", None, &log.archiver_bell, move |stop, bell| {
            while !stop.load(SeqCst) {
                bell.wait(Some(archiver.step(Now::read())));
            }
        })?;
        if let Some(mut offloader) = offloader {
            threads.add("offloader", None, &offloader.bell.clone(), move |stop, bell| {
                host::give_way();
                while !stop.load(SeqCst) {
                    bell.wait(Some(offloader.step(Now::read())));
                }
            })?;
        }
        Ok(threads)
    }

    /// Blocks until all have ended. Fails if the log has failed at any time.
    pub fn stop(self) -> Result<()> {
        let join = |thread: JoinHandle<()>| thread.join().map_err(|_| anyhow!("a thread panicked"));
        self.shared.stop();
        self.shards.into_iter().try_for_each(join)?;
        for (stop, bell, thread) in self.others {
            stop.store(true, SeqCst);
            bell.ring();
            join(thread)?;
        }
        if let Some(Failure::Disk(cause)) = self.shared.progress.failure() {
            bail!("the log had failed: {cause}");
        }
        Ok(())
    }

    /// `work` is given a flag and `bell`. It must return when the flag is set and the bell rings.
    fn add(
        &mut self,
        name: &str,
        core: Option<Core>,
        bell: &Arc<Doorbell>,
        work: impl FnOnce(&AtomicBool, &Doorbell) + Send + 'static,
    ) -> Result<()> {
        let (stop, bell) = (Arc::new(AtomicBool::new(false)), bell.clone());
        self.others.push((stop.clone(), bell.clone(), spawn(name, core, move || work(&stop, &bell))?));
        Ok(())
    }
}

fn spawn(name: &str, core: Option<Core>, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let pinned = move || {
        if let Some(core) = core {
            core.pin_this_thread();
        }
        work();
    };
    thread::Builder::new().name(name.into()).spawn(pinned).context("cannot start a thread")
}
