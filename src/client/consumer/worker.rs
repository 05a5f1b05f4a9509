//! The task that consumes one queue for a member: it locks, pulls, commits, sends failed messages back, and unlocks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::send_back::send_back;
use super::{Inbox, Instruction, Pulled, QueueClient, SharedWindow, SupervisorLink, Window};
use crate::client::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Pulls carry the offset too, but one can be held for long.
const COMMIT_GAP: Duration = Duration::from_secs(1);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// Half of the time for which a broker keeps a lock, as in Java.
const LOCK_TRUSTED_FOR: Duration = Duration::from_secs(30);
/// Keeps a broker that does not hold pulls from being asked in a tight loop.
const EMPTY_PULL_GAP: Duration = Duration::from_millis(50);

/// Consumes one queue until the supervisor takes it away. It retries every failure by itself, and at its end commits
/// the offset and releases the lock.
pub struct Worker {
    pub client: QueueClient,
    pub inbox: Arc<Inbox>,
    pub link: SupervisorLink,
}

impl Worker {
    /// Fails if the last offset could not be committed, or the lock not released.
    pub async fn run(self) -> Result<()> {
        loop {
            let shared = tokio::select! {
                shared = self.open() => shared,
                _ = self.link.await_instruction(|it| it != Instruction::Consume) => return self.unlock().await,
            };
            let is_lock_lost = tokio::select! {
                () = self.consume(&shared) => false,
                () = self.keep_lock(&shared) => true,
                () = self.send_back_failures(&shared) => unreachable!("it never ends"),
            };
            if !is_lock_lost {
                let committed = self.commit_last(&shared).await;
                // While a delivery is in flight, no other member may begin. The lock then lapses by itself.
                let is_busy = shared.read(Window::has_in_flight);
                return committed.and(if is_busy { Ok(()) } else { self.unlock().await });
            }
            // Another member may have gone on meanwhile, so what is buffered is void, and the offset must be read anew.
            tracing::warn!("group {} has lost its lock on {:?}", self.client.member.group, self.client.queue);
            shared.change(Window::close);
            tokio::select! {
                () = shared.wait_for(|window| (!window.has_in_flight()).then_some(())) => {}
                () = self.grace_ended() => return Ok(()),
            }
        }
    }

    /// Takes the lock if there is one to take, and only then reads the offset.
    async fn open(&self) -> Arc<SharedWindow> {
        let (settings, mut last_needed_person) = (self.client.member.settings, None);
        loop {
            let lock_expiry = settings.needs_lock().then(|| Instant::now() + LOCK_TRUSTED_FOR);
            let start = async {
                if settings.needs_lock() && !self.client.lock().await? {
                    return Ok(None);
                }
                self.client.start_offset().await.map(Some)
            };
            match start.await {
                Ok(Some(start)) => {
                    let broker = self.client.queue.broker_name.as_str().into();
                    let window = Window::new(settings, start, lock_expiry);
                    return SharedWindow::new(broker, self.inbox.clone(), window);
                }
                Ok(None) => {}
                Err(error) => self.report_failure(error, &mut last_needed_person),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Ends when the queue can be released.
    async fn consume(&self, shared: &Arc<SharedWindow>) {
        let instruction = tokio::select! {
            instruction = self.link.await_instruction(|it| it != Instruction::Consume) => instruction,
            _ = async { tokio::join!(self.pull_and_follow_resets(shared), self.commit_all(shared), release_delayed(shared)) } => {
                unreachable!("they never end")
            }
        };
        shared.change(Window::close);
        // Without a lock, the next member does not wait for us, so an early commit is worth more than a complete one.
        if instruction != Instruction::Release || self.client.member.settings.is_orderly {
            tokio::select! {
                () = shared.wait_for(|window| window.is_idle().then_some(())) => {}
                () = self.grace_ended() => {}
            }
        }
    }

    /// A reset abandons the pull that is under way, whose answer would undo it.
    async fn pull_and_follow_resets(&self, shared: &Arc<SharedWindow>) {
        let mut resets = self.client.member.resets.listen(&self.client.queue);
        loop {
            tokio::select! {
                () = self.pull_all(shared) => unreachable!("it never ends"),
                Ok(()) = resets.changed() => {}
            }
            let offset = *resets.borrow_and_update();
            shared.change(|window| window.seek(offset));
        }
    }

    async fn pull_all(&self, shared: &Arc<SharedWindow>) {
        let (mut address, mut last_needed_person) = (self.client.address.clone(), None);
        loop {
            let (offset, room) =
                shared.wait_for(|it| it.room().filter(|_| it.holds_lock(Instant::now()))).await;
            let began = Instant::now();
            address.mark_unchanged();
            let pulled = tokio::select! {
                pulled = self.client.pull(offset, room, shared.read(Window::commit_offset)) => pulled,
                // The old primary may be frozen, and never answer.
                Ok(()) = address.changed() => continue,
            };
            match pulled {
                Ok(Pulled { offsets, has_moved, records }) => {
                    last_needed_person = None;
                    // Where retention has overtaken us, the messages that we hold are still good.
                    if has_moved && !(offset < offsets.min && offsets.next == offsets.min) {
                        shared.change(|window| window.seek(offsets.next));
                    } else if self.client.member.settings.is_broadcast {
                        shared.change(|window| window.rewind_and_extend(records, offsets.next));
                    } else {
                        shared.change(|window| window.extend(records, offsets.next));
                    }
                    if offsets.next == offset {
                        sleep_until(began + EMPTY_PULL_GAP).await;
                    }
                }
                Err(error) => {
                    self.report_failure(error, &mut last_needed_person);
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// The first commit is of the start itself, so that a group which began at the end does not begin there again.
    async fn commit_all(&self, shared: &SharedWindow) {
        let (mut committed, mut last_needed_person) = (None, None);
        loop {
            let is_news = |window: &Window| {
                committed != Some(window.commit_offset()) && window.holds_lock(Instant::now())
            };
            let offset = shared.wait_for(|window| is_news(window).then(|| window.commit_offset())).await;
            match self.client.commit(offset).await {
                Ok(()) => (committed, last_needed_person) = (Some(offset), None),
                Err(error) if error.kind() == ErrorKind::Storage => {
                    self.report_failure(error, &mut last_needed_person)
                }
                Err(error) => tracing::debug!("cannot commit an offset of {:?}: {error}", self.client.queue),
            }
            sleep(COMMIT_GAP).await;
        }
    }

    async fn commit_last(&self, shared: &SharedWindow) -> Result<()> {
        if !shared.read(|window| window.holds_lock(Instant::now())) {
            return Ok(());
        }
        self.client.commit(shared.read(Window::commit_offset)).await
    }

    async fn send_back_failures(&self, shared: &Arc<SharedWindow>) {
        loop {
            let (tag, entry, outcome) = shared.wait_for(Window::next_send_back).await;
            let taken = send_back(&self.client, &entry, outcome).await;
            if let Err(error) = &taken {
                tracing::warn!("a message of {:?} will be retried here instead: {error}", self.client.queue);
            }
            shared.change(|window| window.end_send_back(tag, taken.is_ok(), Instant::now()));
        }
    }

    /// Ends if the lock goes to another member, or cannot be renewed while it is still trusted.
    async fn keep_lock(&self, shared: &Arc<SharedWindow>) {
        if !self.client.member.settings.needs_lock() {
            return std::future::pending().await;
        }
        let mut pause = RENEWAL_INTERVAL;
        loop {
            sleep(pause).await;
            let asked = Instant::now();
            if !shared.read(|window| window.holds_lock(asked)) {
                return;
            }
            pause = match self.client.lock().await {
                Ok(true) => {
                    shared.change(|window| window.set_lock_expiry(asked + LOCK_TRUSTED_FOR));
                    RENEWAL_INTERVAL
                }
                Ok(false) => return,
                Err(_) => RETRY_PAUSE,
            };
        }
    }

    async fn unlock(&self) -> Result<()> {
        if self.client.member.settings.needs_lock() { self.client.unlock().await } else { Ok(()) }
    }

    async fn grace_ended(&self) {
        if let Instruction::Stop(deadline) =
            self.link.await_instruction(|it| matches!(it, Instruction::Stop(_))).await
        {
            sleep_until(deadline).await;
        }
    }

    fn report_failure(&self, error: Error, last_needed_person: &mut Option<bool>) {
        if let Some(error) = self.link.sort_failure(error, &self.client.queue, last_needed_person) {
            self.inbox.report(error);
        }
    }
}

async fn release_delayed(shared: &Arc<SharedWindow>) {
    loop {
        let next_due = shared.wait_for(Window::next_due).await;
        let is_moved = shared.wait_for(|window| (window.next_due() != Some(next_due)).then_some(()));
        if timeout_at(next_due, is_moved).await.is_err() {
            shared.change(|window| window.release_due(Instant::now()));
        }
    }
}
