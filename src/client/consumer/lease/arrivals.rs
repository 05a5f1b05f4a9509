//! Tells the receivers when the application wants messages, and hands it what they get.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::watch;

use super::Lease;
use crate::client::consumer::QueueClient;
use crate::client::{Error, Result};

/// The leases that have arrived and that the application has not taken. A receiver asks for more only when there are
/// none, so this holds at most one answer from each.
#[derive(Default)]
pub struct Arrivals(watch::Sender<State>);

/// What the channel of [`Arrivals`] holds.
#[derive(Default)]
struct State {
    /// How many messages the application waits for. It is 0 between its calls.
    wanted: usize,
    leases: VecDeque<Lease>,
    /// Only the latest error is kept.
    error: Option<Error>,
}

/// Withdraws the application's wish when its call ends or is cancelled.
struct Wish<'a>(&'a Arrivals);

impl Drop for Wish<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.wanted = 0);
    }
}

impl Arrivals {
    /// Waits until there is a lease or an error.
    pub async fn take(&self, count_max: usize) -> Result<Vec<Lease>> {
        let _wish = Wish(self);
        loop {
            let taken = self.change(|state| {
                let taken = match state.error.take() {
                    Some(error) => Some(Err(error)),
                    None if state.leases.is_empty() => None,
                    None => Some(Ok(state.leases.drain(..count_max.min(state.leases.len())).collect())),
                };
                state.wanted = if taken.is_some() { 0 } else { count_max };
                taken
            });
            match taken {
                Some(taken) => return taken,
                None => self.wait_for(|state| state.error.is_some() || !state.leases.is_empty()).await,
            };
        }
    }

    /// Waits until the application wants messages and none are here. Returns how many it wants.
    pub async fn demand(&self) -> usize {
        self.wait_for(|state| state.wanted > 0 && state.leases.is_empty()).await
    }

    pub fn add(&self, leases: Vec<Lease>) {
        self.change(|state| state.leases.extend(leases));
    }

    pub fn report(&self, error: Error) {
        self.change(|state| state.error = Some(error));
    }

    /// Waits until the application has taken all the leases from one source.
    pub async fn taken(&self, source: &Arc<QueueClient>) {
        self.wait_for(|state| !state.leases.iter().any(|lease| lease.is_from(source))).await;
    }

    /// Removes the leases from one source.
    pub fn withdraw(&self, source: &Arc<QueueClient>) -> VecDeque<Lease> {
        self.change(|state| {
            let (withdrawn, kept) = state.leases.drain(..).partition(|lease| lease.is_from(source));
            state.leases = kept;
            withdrawn
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.0.send_modify(|state| result = Some(change(state)));
        result.expect("the closure has run")
    }

    /// Returns how many messages are wanted at the moment when `holds`.
    async fn wait_for(&self, holds: impl FnMut(&State) -> bool) -> usize {
        self.0.subscribe().wait_for(holds).await.expect("the sender is here").wanted
    }
}
