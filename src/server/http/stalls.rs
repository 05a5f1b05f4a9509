//! Notices a shard that has stopped running, for the health checks and the metrics.
//!
//! Even an idle shard takes a turn every second. This counts samples and not time, so that a pause of the whole
//! process or machine is not taken for a stall.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::server::listen::router::{ClientRouter, Destination};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// A shard that has taken no turn in this many samples, which is 5 s, has stalled.
const QUIET_SAMPLES_MAX: u32 = 10;

/// Keeps the numbers of the stalled shards up to date, and logs each change.
pub fn watch(router: Arc<ClientRouter>) -> watch::Receiver<Vec<usize>> {
    let (publisher, stalled) = watch::channel(Vec::new());
    tokio::spawn(async move {
        let mut samples = Samples::default();
        loop {
            let turns = match router.destination() {
                Destination::Shards(_, shards) => shards.iter().map(|it| it.turns.load(Relaxed)).collect(),
                _ => Vec::new(),
            };
            let shards = samples.add(&turns);
            if publisher.send_replace(shards.clone()) != shards {
                if shards.is_empty() {
                    tracing::info!("no shard is stalled any more");
                } else {
                    tracing::error!(
                        ?shards,
                        "shards have stalled, so their queues and connections are not served"
                    );
                }
            }
            sleep(SAMPLE_INTERVAL).await;
        }
    });
    stalled
}

/// For each shard, its last count of turns and how many samples in a row have found that count unchanged.
#[derive(Default)]
struct Samples(Vec<(u64, u32)>);

impl Samples {
    /// Takes each shard's count of turns, and returns the shards that have stalled.
    fn add(&mut self, turns: &[u64]) -> Vec<usize> {
        self.0.resize(turns.len(), (0, 0));
        let mut stalled = Vec::new();
        for (shard, ((last, quiet), &now)) in self.0.iter_mut().zip(turns).enumerate() {
            *quiet = if now == *last { quiet.saturating_add(1) } else { 0 };
            *last = now;
            if *quiet >= QUIET_SAMPLES_MAX {
                stalled.push(shard);
            }
        }
        stalled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_stalled_from_its_tenth_quiet_sample_until_its_next_turn() {
        let mut samples = Samples::default();
        for turns in 1..=10 {
            assert!(samples.add(&[turns, 7]).is_empty());
        }
        assert_eq!(samples.add(&[11, 7]), [1]);
        assert!(samples.add(&[12, 8]).is_empty());
    }
}
