//! The controller's storage on a faulty disk.

use std::sync::Arc;

use kerolox::internals::cluster::{Store, Types};
use kerolox::internals::log::RAFT;
use kerolox::internals::runtime::Disk;
use openraft::storage::RaftLogStorage;
use openraft::testing::{StoreBuilder, Suite};
use openraft::{StorageError, Vote};

use crate::support::faulty_disk::FaultyDisk;

struct OnTheFaultyDisk;

impl StoreBuilder<Types, Store, Store> for OnTheFaultyDisk {
    async fn build(&self) -> Result<((), Store, Store), StorageError<u64>> {
        let store = Store::open(Arc::new(FaultyDisk::new(0))).unwrap();
        Ok(((), store.clone(), store))
    }
}

#[test]
fn it_passes_the_librarys_own_suite() {
    Suite::test_all(OnTheFaultyDisk).unwrap();
}

#[tokio::test]
async fn a_node_whose_file_is_damaged_is_a_stranger_and_keeps_the_file() {
    let harms: [fn(&mut Vec<u8>); 3] =
        [|bytes| bytes[20] ^= 1, |bytes| bytes.truncate(100), |bytes| bytes.fill(7)];
    for harm in harms {
        let disk = FaultyDisk::new(0);
        let mut store = Store::open(Arc::new(disk.clone())).unwrap();
        store.save_vote(&Vote::new(3, 7)).await.unwrap();
        disk.tamper(RAFT, harm);
        let mut reopened = Store::open(Arc::new(disk.clone())).unwrap();
        assert!(reopened.raft_id() != store.raft_id() && reopened.read_vote().await.unwrap().is_none());
        assert_eq!(disk.list().unwrap(), ["raft", "raft.damaged"]);
    }
}

#[test]
fn it_opens_on_a_full_disk() {
    let disk = FaultyDisk::new(0);
    let id = Store::open(Arc::new(disk.clone())).unwrap().raft_id();
    disk.set_faults(|faults| faults.capacity_bytes = Some(0));
    assert_eq!(Store::open(Arc::new(disk)).unwrap().raft_id(), id);
}

#[tokio::test]
async fn a_power_cut_at_any_call_keeps_the_id_and_every_vote_that_was_reported_saved() {
    for calls in 0..40 {
        let disk = FaultyDisk::new(calls);
        let mut store = Store::open(Arc::new(disk.clone())).unwrap();
        disk.set_faults(|faults| faults.calls_until_death = Some(calls));
        let mut term = 0;
        while store.save_vote(&Vote::new(term + 1, 7)).await.is_ok() {
            term += 1;
        }
        disk.cut_power();
        let mut reopened = Store::open(Arc::new(disk)).unwrap();
        let found = reopened.read_vote().await.unwrap().map_or(0, |vote| vote.leader_id.term);
        assert!((term..=term + 1).contains(&found) && reopened.raft_id() == store.raft_id(), "{calls} calls");
    }
}
