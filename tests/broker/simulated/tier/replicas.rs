//! A broker group with a tier.

use super::give_tier;
use super::sweeping::assert_tidy;
use crate::simulated::replication::cluster::Cluster;
use crate::support::faulty_store::{Fault, FaultyStore};
use crate::support::history::body;
use crate::support::link::{Link, Messages, Request, number};

/// Sends to the primary, and returns the offset if the send is acknowledged.
fn send(cluster: &mut Cluster, primary: usize, body: &[u8]) -> Option<u64> {
    let mut link = cluster.nodes[primary].simulation.connect();
    link.write(&Request::send("t", 0, body).encode());
    for _ in 0..3000 {
        cluster.tick().unwrap();
        if let Some(answer) = link.try_read() {
            return (answer.header.code == 0).then(|| number(&answer, "queueOffset"));
        }
    }
    None
}

fn pass(cluster: &mut Cluster, seconds: u32) {
    let now = |cluster: &Cluster| cluster.nodes[0].simulation.world().now.instant;
    let until = now(cluster) + seconds * crate::simulated::SECOND;
    while now(cluster) < until {
        cluster.tick().unwrap();
    }
}

#[test]
fn failovers_in_mid_upload_lose_nothing_and_an_emptied_replica_copies_only_the_local_part() {
    for seed in 0..3 {
        let (mut cluster, store, mut stored) = (Cluster::new(seed), FaultyStore::default(), Messages::new());
        cluster.nodes.iter().for_each(|node| give_tier(&node.simulation, &store));
        store.state().latency_ms = 100;
        for round in 0..4 {
            let primary = cluster.settle().unwrap();
            store.state().fault = if round == 2 { Fault::Throttling } else { Fault::None };
            for number in 0..50 {
                let body = body(100 * round + number, 3000);
                stored.extend(send(&mut cluster, primary, &body).map(|offset| (offset, body)));
            }
            match round {
                1 => cluster.nodes[primary].is_frozen = true,
                _ => cluster.crash(primary, true),
            }
            pass(&mut cluster, 10);
        }
        let primary = cluster.settle().unwrap();
        pass(&mut cluster, 100);
        assert_tidy(&cluster.nodes[primary].simulation, &store);

        let emptied = (primary + 1) % 3;
        cluster.wipe(emptied);
        cluster.settle().unwrap();
        assert!(
            cluster.nodes[emptied].simulation.files(".log").len() <= 7 && store.names(".manifest").len() > 12
        );
        let mut primary = primary;
        for _ in 0..20 {
            if primary != emptied {
                cluster.crash(primary, false);
                pass(&mut cluster, 3);
                primary = cluster.settle().unwrap();
            }
        }
        store.state().latency_ms = 0;
        assert_eq!(stored.len(), 200, "seed {seed}");
        assert_eq!(cluster.nodes[primary].simulation.connect().drain("t", 0, 0), stored, "seed {seed}");
    }
}
