//! An account that is removed, or whose secret is replaced, gets nothing more on the connections that it has.

use kerolox::internals::wire::{Signer, request};

use super::site::{ACCOUNTS, Client, DENIED, Site};
use crate::support::link::{Link, Request};
use crate::support::process::eventually;

#[test]
fn a_held_pull_and_a_producer_get_nothing_after_their_secret_is_replaced() {
    let site = Site::new();
    let broker = site.start_with_accounts(&["--transaction-check-interval", "1s"]);
    let [mut root, mut worker, mut shop] =
        ["root", "worker", "shop"].map(|name| Client::of(&broker.address, name));
    root.ok(&Request::topic("t", 1));
    worker.ok(&Request::heartbeat("c", "g", "t", |_| {}));
    worker.write(&Request::pull("t", 0, 0).held().numbered(1).encode());
    worker.offset(request::MAX_OFFSET, "t", 0);
    shop.ok(&Request::producer_heartbeat("old"));

    site.put(
        "acl.toml",
        ACCOUNTS.replace("worker-hunter2", "a-new-secret").replace("shop-hunter2", "a-new-secret"),
    );
    eventually("it is reloaded", || broker.log().contains("reloaded the accounts"));
    root.ok(&Request::send("t", 0, "after the reload"));
    let answer = worker.read_answer().unwrap();
    assert_eq!((answer.header.code, answer.body.len()), (DENIED, 0));
    let members = Request::new(request::GROUP_MEMBERS).with("consumerGroup", "g");
    eventually("its queues are dealt to others", || root.call(&members).header.code != 0);

    let mut renewed = Client::of(&broker.address, "shop");
    renewed.signer = Some(Signer::new("shop", "a-new-secret"));
    renewed.ok(&Request::producer_heartbeat("new"));
    renewed.ok(&Request::send("t", 0, "half").half().property("CHECK_IMMUNITY_TIME_IN_SECONDS", 1));
    // Checks go to a group's producers in turn, so one of these two would have been the old producer's.
    (0..2).for_each(|_| drop(renewed.next_request(request::CHECK_TRANSACTION)));
    shop.write(&Request::producer_heartbeat("old").encode());
    let first = shop.read().unwrap().header;
    assert_eq!((first.is_response(), first.code), (true, DENIED));
}
