use kerolox::wire::code::request::{CLUSTER_INFO, REGISTER_BROKER, ROUTE, UNREGISTER_BROKER};
use rustix::process::Signal;

use crate::support::link::{Link, Request, raw_frame};
use crate::support::process::{Broker, Socket, eventually};

fn route(topic: &str) -> Request {
    Request::new(ROUTE).with("topic", topic)
}

#[test]
fn a_topic_is_routable_when_its_creation_is_answered_in_the_form_that_each_client_reads() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &["--advertise", "localhost:7"]);
    let mut names = Socket::to(&broker.name_server);
    names.refused(&route("t"), 17, "does not exist");
    broker.connect().ok(&Request::topic("t", 3));
    let expected = r#"{"brokerDatas":[{"brokerAddrs":{"0":"localhost:7"},"brokerName":"broker-a","cluster":"DefaultCluster"}],"filterServerTable":{},"queueDatas":[{"brokerName":"broker-a","perm":6,"readQueueNums":3,"topicSysFlag":0,"writeQueueNums":3}]}"#;
    assert_eq!(names.ok(&route("t")).body, expected.as_bytes());
    names.write(&raw_frame(
        0,
        br#"{"code":105,"language":"GO","version":317,"extFields":{"topic":"t"}}"#,
        b"",
    ));
    assert_eq!(names.read().unwrap().body, expected.replace(r#""0""#, "0").as_bytes());
    broker.connect().ok(&Request::delete_topic("t"));
    names.refused(&route("t"), 17, "does not exist");
}

#[test]
fn a_broker_registers_with_an_outside_name_server_until_it_stops() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let outside = Broker::start(directories[0].path(), &[]);
    let args = ["--broker-name", "b", "--namesrv-listen", "off", "--namesrv", &outside.name_server];
    let broker = Broker::start(directories[1].path(), &args);
    let mut names = Socket::to(&outside.name_server);
    broker.connect().ok(&Request::topic("t", 3));
    eventually("the topic is routed", || names.call(&route("t")).header.code == 0);
    assert!(outside.stdout(&["send", "t", "hello", "--json"]).contains(r#""broker":"b""#));
    broker.stop(Signal::TERM);
    eventually("the route has gone", || names.call(&route("t")).header.code == 17);
}

#[test]
fn bad_requests_are_refused_and_the_own_broker_cannot_be_displaced() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut names = Socket::to(&broker.name_server);
    let before = names.ok(&Request::new(CLUSTER_INFO)).body;
    let register =
        Request::new(REGISTER_BROKER).with("clusterName", "c").with("brokerName", "x").with("brokerId", 0);
    let register = register.with("brokerAddr", "127.0.0.1:1");
    names.refused(&Request::new(ROUTE), 29, "field topic is missing");
    names.refused(&Request::new(4242), 3, "4242");
    names.refused(&register.clone().with("brokerId", -1), 29, "brokerId must not be negative");
    names.refused(&register.clone().body("[".repeat(100_000)), 29, "malformed registration");
    names.refused(&register.clone().with("bodyCrc32", 5).body("{}"), 1, "checksum");
    names.refused(&register.with("brokerName", "broker-a"), 1, "clashes");
    names.ok(&Request::new(UNREGISTER_BROKER).with("brokerAddr", &broker.address));
    assert_eq!(names.ok(&Request::new(CLUSTER_INFO)).body, before);
    names.write(&[0xFF; 8]);
    assert!(names.read().is_none());
}
