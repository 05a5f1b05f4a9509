//! Reports the brokers that a command's output leaves out, so that a partial result never looks whole.

use anyhow::{Result, bail};

use super::print;
use crate::client::{Cluster, Error};

/// Warns of each broker that has no primary, and of `failures`, the brokers that were asked and failed. Lists and
/// descriptions call this, and show what they can.
pub async fn warn(cluster: &Cluster, failures: &[(String, Error)]) {
    for (broker, error) in failures {
        eprintln!("Warning: {}", print::escaped(&format!("this leaves out {broker}: {error}")));
    }
    for broker in cluster.absent_brokers().await {
        eprintln!("Warning: this leaves out {}, which has no primary.", print::escaped(&broker));
    }
}

/// Fails if a broker has no primary. A command that promises all of a topic's messages prints the messages that it can
/// get, and then returns this result.
pub async fn check(cluster: &Cluster) -> Result<()> {
    let absent = cluster.absent_brokers().await;
    if !absent.is_empty() {
        bail!(
            "any messages on {} are left out, for lack of a primary\nSee `kerolox cluster status`, or name another broker with --broker.",
            absent.join(", ")
        );
    }
    Ok(())
}
