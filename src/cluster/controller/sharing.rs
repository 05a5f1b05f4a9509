//! Keeps the name servers' keys and values the same on every node: each reports a digest of its table, and copies
//! from any node whose digest differs.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use tokio::time::{sleep, timeout};

use super::network::PeerClient;
use super::peer::Request;
use super::{ANSWER_MAX, Controller, REPORT_INTERVAL};
use crate::cluster::values::Entries;

impl Controller {
    pub(super) async fn share_values(self: Arc<Self>) {
        // The digest that each node had when we last copied from it. There is nothing new there until it changes.
        let mut copied = BTreeMap::new();
        loop {
            sleep(REPORT_INTERVAL).await;
            let digests = self.local().node_table.values_digests(Instant::now());
            copied.retain(|address, _| digests.iter().any(|(alive, _)| alive == address));
            for (address, digest) in digests {
                let is_known = digest == self.values.digest() || copied.get(&address) == Some(&digest);
                if is_known || address == self.peering.address {
                    continue;
                }
                match self.copy_values(&address).await {
                    Ok(()) => _ = copied.insert(address, digest),
                    Err(error) => {
                        tracing::warn!(address, %error, "cannot copy a node's keys and values");
                        sleep(ANSWER_MAX).await;
                    }
                }
            }
        }
    }

    async fn copy_values(&self, address: &str) -> io::Result<()> {
        let (mut caller, mut after) = (PeerClient::new(&self.peering, address), None);
        loop {
            let page: Entries = timeout(ANSWER_MAX, caller.call(&Request::Values { after })).await??;
            after = page.keys().next_back().cloned();
            if after.is_none() {
                return Ok(());
            }
            self.values.merge(page).await.map_err(|refusal| io::Error::other(refusal.remark))?;
        }
    }
}
