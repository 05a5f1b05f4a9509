//! A consumer's main task: it keeps one worker on each queue that is assigned to the member.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot, watch};
use tokio::task::{self, JoinError, JoinHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::{Instruction, Member, Membership, Model, QueueClient, SupervisorLink};
use crate::client::{Error, Result};
use crate::model::MessageQueue;

/// A notice, a lost connection or a worker's failure brings the next round forward.
const ROUND_INTERVAL: Duration = Duration::from_secs(10);
/// The least time between rounds, and the first pause after one that was incomplete.
const ROUND_GAP: Duration = Duration::from_millis(100);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(3);

/// Makes the worker of one queue.
pub type NewWorker = Box<
    dyn Fn(QueueClient, SupervisorLink) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send + Sync,
>;

/// The application's end of a supervisor. Dropping it begins the shutdown.
pub struct Running {
    pub client_id: String,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<()>>,
}

impl Running {
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        joined(self.task.await)
    }
}

/// Owns a consumer's workers. In each round it refreshes the membership, starts a worker for each new queue, and tells
/// the worker of each lost queue to release it.
pub struct Supervisor {
    member: Arc<Member>,
    membership: Membership,
    new_worker: NewWorker,
    wake: Arc<Notify>,
    /// A queue stays here until its worker has ended, so that it never has two.
    handles: BTreeMap<MessageQueue, WorkerHandle>,
    workers: JoinSet<Result<()>>,
}

/// The supervisor's end of one worker: its task, its instruction, and the address of its queue's primary.
struct WorkerHandle {
    worker: task::Id,
    instructions: watch::Sender<Instruction>,
    address: watch::Sender<Option<String>>,
}

impl Supervisor {
    /// `wake` brings the next round forward, and `grace` is how long a shutdown waits for the deliveries in flight.
    pub fn spawn(
        member: Arc<Member>,
        membership: Membership,
        new_worker: NewWorker,
        wake: Arc<Notify>,
        grace: Duration,
    ) -> Running {
        let (client_id, (stop, stopped)) = (member.client_id.clone(), oneshot::channel());
        let supervisor = Supervisor {
            member,
            membership,
            new_worker,
            wake,
            handles: BTreeMap::new(),
            workers: JoinSet::new(),
        };
        Running { client_id, stop, task: tokio::spawn(supervisor.run(stopped, grace)) }
    }

    /// Runs until the sender of `stop` is dropped, and then gives the deliveries in flight `grace` to come back.
    async fn run(mut self, stop: oneshot::Receiver<()>, grace: Duration) -> Result<()> {
        tokio::select! {
            _ = stop => {}
            () = self.supervise() => unreachable!("it never ends"),
        }
        let instruction = Instruction::Stop(Instant::now() + grace);
        for handle in self.handles.values() {
            handle.instructions.send_replace(instruction);
        }
        let mut outcome = Ok(());
        while let Some(ended) = self.workers.join_next().await {
            outcome = outcome.and(joined(ended));
        }
        // Only now do the others rebalance, so they find the offsets committed and the locks free.
        self.membership.leave().await;
        if let Model::Broadcast(file) = &self.member.model {
            outcome = outcome.and(file.close().await);
        }
        outcome
    }

    async fn supervise(&mut self) {
        let mut pause = ROUND_GAP;
        loop {
            self.assign();
            sleep(ROUND_GAP).await;
            tokio::select! {
                () = sleep(pause) => {}
                () = self.wake.notified() => {}
                Some(ended) = self.workers.join_next_with_id() => self.remove_worker(ended),
            }
            let is_complete = self.membership.refresh().await;
            pause = match is_complete {
                true => ROUND_INTERVAL,
                false if pause == ROUND_INTERVAL => ROUND_GAP,
                false => RETRY_PAUSE_MAX.min(pause * 2),
            };
            while let Some(ended) = self.workers.try_join_next_with_id() {
                self.remove_worker(ended);
            }
        }
    }

    fn assign(&mut self) {
        let assigned: BTreeSet<_> = self.membership.queues().map(|(queue, _)| queue).collect();
        for (queue, handle) in &self.handles {
            if !assigned.contains(queue) {
                handle.instructions.send_replace(Instruction::Release);
            }
            if let Some(address) = self.membership.address(queue)
                && handle.address.borrow().as_ref() != Some(address)
            {
                handle.address.send_replace(Some(address.clone()));
            }
        }
        for (queue, filter) in self.membership.queues() {
            if self.handles.contains_key(queue) {
                continue;
            }
            let instructions = watch::Sender::new(Instruction::Consume);
            let address = watch::Sender::new(self.membership.address(queue).cloned());
            let (member, filter) = (self.member.clone(), filter.clone());
            let client = QueueClient { member, queue: queue.clone(), filter, address: address.subscribe() };
            let link = SupervisorLink { instructions: instructions.subscribe(), refresh: self.wake.clone() };
            let worker = self.workers.spawn((self.new_worker)(client, link)).id();
            self.handles.insert(queue.clone(), WorkerHandle { worker, instructions, address });
        }
    }

    fn remove_worker(&mut self, ended: Result<(task::Id, Result<()>), JoinError>) {
        let id = ended.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
        self.handles.retain(|_, handle| handle.worker != id);
        if let Err(error) = joined(ended.map(|(_, outcome)| outcome)) {
            let group = &self.member.group;
            tracing::warn!("group {group} gave up a queue uncleanly, so messages may repeat: {error}");
        }
    }
}

/// A task's outcome. If it has panicked or its runtime has stopped, that is the error.
fn joined(ended: Result<Result<()>, JoinError>) -> Result<()> {
    ended.unwrap_or_else(|error| Err(Error::NoBroker(format!("the consumer has stopped: {error}"))))
}
