use std::io::Read;
use std::net::TcpListener;

use kerolox::internals::model::{PERM_INHERIT, Route};
use kerolox::internals::wire::RegistrationBody;
use kerolox::internals::wire::request::{
    CLUSTER_INFO, DELETE_VALUE, GET_VALUE, PUT_VALUE, REGISTER_BROKER, ROUTE, UNREGISTER_BROKER,
};
use rustix::process::Signal;

use super::nodes::Nodes;
use crate::support::link::{Link, Request, raw_frame, take_frame};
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

#[test]
fn there_are_routes_named_after_the_cluster_and_each_broker_and_no_list_shows_them() {
    let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let first = Broker::start(directories[0].path(), &["--auto-create-topics", "false"]);
    let args = ["--broker-name", "b", "--auto-create-topics", "false", "--namesrv", &first.name_server];
    let _second = Broker::start(directories[1].path(), &args);
    let mut names = Socket::to(&first.name_server);
    let mut brokers = |topic| {
        let found: Route = names.call(&route(topic)).json().unwrap_or_default();
        found.broker_datas.into_iter().map(|broker| broker.broker_name).collect::<Vec<_>>()
    };
    eventually("the second broker has registered", || brokers("b") == ["b"]);
    assert_eq!(brokers("broker-a"), ["broker-a"]);
    assert_eq!(brokers("DefaultCluster"), ["b", "broker-a"]);
    assert!(!first.stdout(&["topic", "list"]).contains("DefaultCluster"));

    first.connect().ok(&Request::topic("DefaultCluster", 2));
    assert_eq!(brokers("DefaultCluster"), ["broker-a"], "a real topic is routed only where it exists");
}

#[test]
fn an_outside_name_server_is_given_the_routes_named_after_the_cluster_and_the_broker() {
    let (outside, directory) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let _broker = Broker::start(directory.path(), &["--namesrv", &outside.local_addr().unwrap().to_string()]);
    let (mut stream, mut received) = (outside.accept().unwrap().0, Vec::new());
    let registration = loop {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        received.extend(byte);
        if let Some(frame) = take_frame(&mut received) {
            break frame.json::<RegistrationBody>().unwrap();
        }
    };
    let topics = registration.topic_config_serialize_wrapper.topic_config_table;
    for name in ["DefaultCluster", "broker-a"] {
        assert_eq!(topics[name].queues().perm, PERM_INHERIT);
    }
}

fn on_key(code: i32, key: &str) -> Request {
    Request::new(code).with("namespace", "ORDER_TOPIC_CONFIG").with("key", key)
}

fn value(broker: &Broker, key: &str) -> Option<String> {
    let answer = Socket::to(&broker.name_server).call(&on_key(GET_VALUE, key));
    answer.header.fields.field("value").value.map(str::to_owned)
}

#[test]
fn keys_and_values_survive_a_kill() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    let mut names = Socket::to(&broker.name_server);
    for key in ["kept", "deleted"] {
        names.ok(&on_key(PUT_VALUE, key).with("value", "broker-a:4"));
    }
    names.ok(&on_key(DELETE_VALUE, "deleted"));
    drop(broker);
    let broker = Broker::start(directory.path(), &[]);
    assert_eq!([value(&broker, "kept"), value(&broker, "deleted")], [Some("broker-a:4".into()), None]);
}

#[test]
fn keys_and_values_reach_every_node_and_one_that_was_down_brings_no_deleted_key_back() {
    let mut nodes = Nodes::formed();
    nodes.start(3, &["--witness"]);
    let await_everywhere = |nodes: &Nodes, key, expected: Option<&str>| {
        eventually("every node agrees", || {
            nodes.running.iter().flatten().all(|node| value(node, key).as_deref() == expected)
        });
    };
    // The fourth node is no voter.
    Socket::to(&nodes.node(3).name_server).ok(&on_key(PUT_VALUE, "old").with("value", "1"));
    await_everywhere(&nodes, "old", Some("1"));

    nodes.running[3] = None;
    let mut names = Socket::to(&nodes.node(0).name_server);
    names.ok(&on_key(DELETE_VALUE, "old"));
    names.ok(&on_key(PUT_VALUE, "new").with("value", "2"));
    nodes.start(3, &["--witness"]);
    await_everywhere(&nodes, "new", Some("2"));
    await_everywhere(&nodes, "old", None);
}
