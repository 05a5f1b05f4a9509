//! The name server's keys and values on a faulty disk.

use std::sync::Arc;

use kerolox::internals::cluster::{BYTES_MAX, Key, Values};
use kerolox::internals::log::{VALUES, VALUES_MAGIC, files};
use kerolox::internals::runtime::Disk;

use crate::support::faulty_disk::FaultyDisk;

fn open(disk: &FaultyDisk) -> Values {
    Values::open(Arc::new(disk.clone())).unwrap()
}

fn key(name: &str) -> Key {
    ("n".into(), name.into())
}

async fn copy(from: &Values, to: &Values) {
    let mut page = from.page(None);
    while let Some(last) = page.keys().next_back().cloned() {
        to.merge(page).await.unwrap();
        page = from.page(Some(last));
    }
}

#[tokio::test]
async fn a_power_cut_at_any_call_keeps_every_change_that_was_answered() {
    for calls in 0..20 {
        let disk = FaultyDisk::new(calls);
        let (values, mut answered) = (open(&disk), 0);
        disk.set_faults(|faults| faults.calls_until_death = Some(calls));
        while values.set(key("k"), Some((answered + 1).to_string()), 0).await.is_ok() {
            answered += 1;
        }
        disk.cut_power();
        let found = open(&disk).get(&key("k")).map_or(0, |value| value.parse().unwrap());
        assert!((answered..=answered + 1).contains(&found), "{calls} calls");
    }
}

#[tokio::test]
async fn tables_that_parted_become_equal_and_the_later_change_wins() {
    let (a, b) = (open(&FaultyDisk::new(0)), open(&FaultyDisk::new(1)));
    let large = Some("v".repeat(BYTES_MAX * 3 / 4));
    for name in ["changed", "deleted"] {
        a.set(key(name), Some("first".into()), 100).await.unwrap();
    }
    copy(&a, &b).await;
    // The second node's clock is behind.
    b.set(key("changed"), Some("second".into()), 5).await.unwrap();
    b.set(key("deleted"), None, 5).await.unwrap();
    a.set(key("a"), large.clone(), 100).await.unwrap();
    b.set(key("b"), large.clone(), 5).await.unwrap();
    copy(&a, &b).await;
    copy(&b, &a).await;
    assert_eq!(a.digest(), b.digest());
    let found = ["changed", "deleted", "a", "b"].map(|name| a.get(&key(name)));
    assert!(found == [Some("second".into()), None, large.clone(), large]);
}

#[tokio::test]
async fn values_and_deletions_are_bounded() {
    let (values, third) = (open(&FaultyDisk::new(0)), "x".repeat(BYTES_MAX / 3));
    for time_ms in 0..5 {
        values.set(key(&format!("{time_ms}{third}")), None, time_ms).await.unwrap();
    }
    assert_eq!(values.page(None).values().map(|change| change.time_ms).collect::<Vec<_>>(), [3, 4]);
    for (name, fits) in [("a", true), ("b", true), ("c", false), ("a", true)] {
        assert_eq!(values.set(key(name), Some(third.clone()), 9).await.is_ok(), fits, "{name}");
    }
}

#[tokio::test]
async fn the_file_has_its_documented_layout_and_is_kept_if_damaged() {
    let disk = FaultyDisk::new(0);
    open(&disk).set(key("k"), Some("v".into()), 3).await.unwrap();
    let payload = files::load(&disk, VALUES, VALUES_MAGIC).unwrap().unwrap();
    assert_eq!(payload, &b"\x01\x01n\x01k\x06\x01\x01v"[..]);
    disk.tamper(VALUES, |bytes| bytes[20] ^= 1);
    assert_eq!(open(&disk).get(&key("k")), None);
    assert_eq!(disk.list().unwrap(), ["values.damaged"]);
}
