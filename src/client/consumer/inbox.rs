//! Hands messages from the queues' workers to the application. Queues with something to deliver are served in rotation.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};

use tokio::sync::Notify;
use tokio::time::Instant;

use super::{DeliveryTag, Entry, Window};
use crate::client::{Error, Result};

/// The list of a consumer's queues that have a message ready, and the last error for the application. Workers fill it,
/// and [`Consumer`](super::Consumer) polls it.
#[derive(Default)]
pub struct Inbox {
    state: Mutex<State>,
}

/// What the lock of an [`Inbox`] protects.
#[derive(Default)]
struct State {
    /// The windows that can deliver, each at most once.
    ready: VecDeque<Weak<SharedWindow>>,
    /// Only the latest error is kept.
    error: Option<Error>,
    waker: Option<Waker>,
}

/// A message that has been taken from its window. It is in flight until it is settled there.
pub struct Taken {
    pub shared: Arc<SharedWindow>,
    pub tag: DeliveryTag,
    pub entry: Entry,
}

impl Inbox {
    pub fn report(&self, error: Error) {
        self.change(|state| state.error = Some(error));
    }

    pub fn poll_next(&self, context: &Context) -> Poll<Result<Taken>> {
        loop {
            let mut state = self.state.lock().expect("no holder panics");
            if let Some(error) = state.error.take() {
                return Poll::Ready(Err(error));
            }
            let Some(shared) = state.ready.pop_front() else {
                state.waker = Some(context.waker().clone());
                return Poll::Pending;
            };
            drop(state);
            if let Some(shared) = shared.upgrade()
                && let Some((tag, entry)) = shared.take_next()
            {
                return Poll::Ready(Ok(Taken { shared, tag, entry }));
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().expect("no holder panics");
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// One queue's [`Window`] behind a lock, shared by its worker, the inbox and its deliveries. Every change wakes those
/// who wait on it, and lists it in the inbox if it can deliver.
pub struct SharedWindow {
    pub broker: Arc<str>,
    inbox: Arc<Inbox>,
    state: Mutex<WindowState>,
    changed: Notify,
}

/// A window, and whether it is in the inbox's list.
struct WindowState {
    window: Window,
    is_listed: bool,
}

impl SharedWindow {
    pub fn new(broker: Arc<str>, inbox: Arc<Inbox>, window: Window) -> Arc<SharedWindow> {
        // A consumer that is never polled would otherwise list every window that it ever had.
        inbox.change(|state| state.ready.retain(|shared| shared.strong_count() > 0));
        let state = Mutex::new(WindowState { window, is_listed: false });
        Arc::new(SharedWindow { broker, inbox, state, changed: Notify::new() })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Window) -> T) -> T {
        read(&self.state.lock().expect("no holder panics").window)
    }

    /// Changes the window, and wakes whoever that may concern.
    pub fn change(self: &Arc<Self>, change: impl FnOnce(&mut Window)) {
        self.with_state(|state| change(&mut state.window));
        self.changed.notify_waiters();
    }

    /// Waits until `find` finds something in the window.
    pub async fn wait_for<T>(&self, find: impl Fn(&Window) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            match self.read(&find) {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    fn take_next(self: &Arc<Self>) -> Option<(DeliveryTag, Entry)> {
        self.with_state(|state| {
            state.is_listed = false;
            state.window.deliver(Instant::now())
        })
    }

    /// Afterwards the window is listed in the inbox if it has something to deliver.
    fn with_state<T>(self: &Arc<Self>, act: impl FnOnce(&mut WindowState) -> T) -> T {
        let mut state = self.state.lock().expect("no holder panics");
        let result = act(&mut state);
        if !state.is_listed && state.window.can_deliver(Instant::now()) {
            state.is_listed = true;
            drop(state);
            self.inbox.change(|inbox| inbox.ready.push_back(Arc::downgrade(self)));
        }
        result
    }
}
