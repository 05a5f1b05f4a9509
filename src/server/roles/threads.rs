//! Gives each part of the engine a thread, and stops them in the order that loses nothing.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, anyhow, bail};

use super::links::ReplicaSockets;
use super::peer_port::LinkSink;
use crate::engine::driver::{self, Arrivals};
use crate::engine::{Engine, Shared};
use crate::flush::Failure;
use crate::runtime::clock::Now;
use crate::runtime::host::{Core, MEMLOCK_REMEDY};

pub struct Threads {
    pub shared: Arc<Shared>,
    /// One for each shard.
    pub arrivals: Vec<Arc<Arrivals>>,
    pub link_sink: LinkSink,
    shards: Vec<JoinHandle<()>>,
    /// The flush core first, so that the allocator's last mark covers its last sync.
    helpers: Vec<(Arc<AtomicBool>, JoinHandle<()>)>,
}

impl Threads {
    /// Returns when every shard is serving.
    pub fn start(engine: Engine) -> anyhow::Result<Threads> {
        let Engine { shared, shards, mut flush_core, mut allocator, mut archiver } = engine;
        // Pinning two threads to one core would do more harm than pinning none.
        let mut cores =
            Some(Core::exclusive()).filter(|cores| cores.len() > shards.len()).into_iter().flatten();
        let mut threads = Threads {
            shared: shared.clone(),
            arrivals: Vec::new(),
            link_sink: LinkSink { sockets: Arc::default(), bell: shared.progress.bell.clone() },
            shards: Vec::new(),
            helpers: Vec::new(),
        };
        for (index, shard) in shards.into_iter().enumerate() {
            let (arrivals, (report, outcome)) = (Arc::new(Arrivals::default()), mpsc::sync_channel(1));
            threads.arrivals.push(arrivals.clone());
            threads.shards.push(spawn(format!("shard-{index}"), cores.next(), move || {
                if let Err(error) = driver::run(shard, arrivals, || drop(report.send(Ok(())))) {
                    drop(report.send(Err(error)));
                }
            })?);
            outcome.recv()?.map_err(|error| {
                anyhow!(
                    "cannot start shard {index}: {error}. If the memlock limit is the cause, {MEMLOCK_REMEDY}"
                )
            })?;
        }

        let (log, bell) = (shared.log.clone(), shared.progress.bell.clone());
        let (mut feeds, sockets) = (ReplicaSockets::default(), threads.link_sink.sockets.clone());
        threads.add_helper("flush", cores.next(), move |is_last| {
            if is_last {
                while flush_core.step(Instant::now()) {}
            } else {
                feeds.turn(&mut flush_core, &sockets, &bell)
            }
        })?;
        let bell = log.allocator_bell.clone();
        threads.add_helper("allocator", None, move |is_last| {
            if !is_last {
                bell.wait(Some(allocator.step(Instant::now())));
            } else if let Err(error) = allocator.write_mark() {
                tracing::error!(%error, "cannot write the mark");
            }
        })?;
        threads.add_helper("archiver", None, move |is_last| {
            (!is_last).then(|| log.archiver_bell.wait(Some(archiver.step(Now::read()))));
        })?;
        Ok(threads)
    }

    /// Fails if the log did, at any time.
    pub fn stop(self) -> anyhow::Result<()> {
        let join = |thread: JoinHandle<()>| thread.join().map_err(|_| anyhow!("a thread panicked"));
        self.shared.stop();
        self.shards.into_iter().try_for_each(join)?;
        let log = &self.shared.log;
        for (stop, thread) in self.helpers {
            stop.store(true, SeqCst);
            [&self.shared.progress.bell, &log.allocator_bell, &log.archiver_bell]
                .iter()
                .for_each(|bell| bell.ring());
            join(thread)?;
        }
        if let Some(Failure::Disk(cause)) = self.shared.progress.failure() {
            bail!("the log had failed: {cause}");
        }
        Ok(())
    }

    /// `step` is called over and over, and once more with `true` at the stop.
    fn add_helper(
        &mut self,
        name: &str,
        core: Option<Core>,
        mut step: impl FnMut(bool) + Send + 'static,
    ) -> anyhow::Result<()> {
        let stop = Arc::new(AtomicBool::new(false));
        let is_stopping = stop.clone();
        let thread = spawn(name.to_owned(), core, move || {
            while !is_stopping.load(SeqCst) {
                step(false);
            }
            step(true);
        })?;
        self.helpers.push((stop, thread));
        Ok(())
    }
}

fn spawn(
    name: String,
    core: Option<Core>,
    work: impl FnOnce() + Send + 'static,
) -> anyhow::Result<JoinHandle<()>> {
    let pinned = move || {
        core.into_iter().for_each(Core::pin_this_thread);
        work();
    };
    thread::Builder::new().name(name).spawn(pinned).context("cannot start a thread")
}
