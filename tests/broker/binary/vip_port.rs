//! The port two below the broker's, which old Java clients and the dashboard dial.

use std::net::{SocketAddr, TcpListener, TcpStream};

use kerolox::internals::message::decode_offset_id;
use rustix::process::Signal;

use super::nodes::Nodes;
use crate::support::link::{Link, Request, bodies, decoded};
use crate::support::process::{Broker, Socket, eventually, failure, kerolox, serve};

pub fn vip_of(broker: &Broker) -> String {
    let address: SocketAddr = broker.address.parse().unwrap();
    SocketAddr::new(address.ip(), address.port() - 2).to_string()
}

/// Sends through `address`, and returns the host in the message's id.
fn host_in_id(address: &str) -> String {
    let receipt = Socket::to(address).ok(&Request::send("t", 0, "m"));
    decode_offset_id(receipt.header.fields.field("msgId").text().unwrap()).unwrap().0.to_string()
}

#[test]
fn the_vip_port_serves_and_ids_name_the_main_port() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Broker::start(directory.path(), &[]);
    // A client subtracts two from the port in an id as well.
    assert_eq!(host_in_id(&vip_of(&broker)), broker.address);
    let pulled = Socket::to(&vip_of(&broker)).ok(&Request::pull("t", 0, 0));
    assert_eq!(decoded(&pulled)[0].store_host().to_string(), broker.address);
    drop(broker);

    let broker = Broker::start(directory.path(), &["--advertise", "127.0.0.1:7"]);
    assert_eq!(host_in_id(&vip_of(&broker)), "127.0.0.1:7");
}

#[test]
fn the_vip_port_can_be_moved_or_switched_off() {
    let (directory, host) = (tempfile::tempdir().unwrap(), Nodes::new().host);
    let [listen, moved] = [20_002, 20_005].map(|port| format!("{host}:{port}"));
    let broker = Broker::start(directory.path(), &["--listen", &listen, "--vip-listen", &moved]);
    assert_eq!(host_in_id(&moved), listen);
    assert!(TcpStream::connect(vip_of(&broker)).is_err());
    drop(broker);

    let broker = Broker::start(directory.path(), &["--listen", &listen, "--vip-listen", "off"]);
    assert!(TcpStream::connect(vip_of(&broker)).is_err());
    assert!(!broker.log().contains("VIP"), "{}", broker.log());
}

#[test]
fn a_vip_port_that_is_taken_stops_the_start_only_if_it_was_chosen() {
    let (directory, host) = (tempfile::tempdir().unwrap(), Nodes::new().host);
    let [taken, listen] = [20_000, 20_002].map(|port| format!("{host}:{port}"));
    let squatter = TcpListener::bind(&taken).unwrap();
    let chosen = ["--listen", &listen, "--vip-listen", &taken];
    let error = failure(serve(kerolox(), directory.path(), &chosen).output().unwrap());
    assert!(error.contains("is taken") && error.contains("--vip-listen"), "{error}");

    let broker = Broker::start(directory.path(), &["--listen", &listen]);
    assert!(broker.log().contains(&format!("no VIP port, because {taken} is taken")), "{}", broker.log());
    drop((broker, squatter));

    let broker = Broker::start(directory.path(), &["--listen", &listen, "--namesrv-listen", &taken]);
    broker.stdout(&["topic", "create", "t"]);
}

#[test]
fn a_default_vip_port_is_given_up_to_a_broker_that_is_configured_to_use_it() {
    let (directories, host) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), Nodes::new().host);
    let [lower, upper] = [20_002, 20_004].map(|port| format!("{host}:{port}"));
    let first = Broker::start(directories[0].path(), &["--listen", &upper]);
    let mut earlier = Socket::to(&lower);
    earlier.ok(&Request::send("t", 0, "before"));

    let second = Broker::start(directories[1].path(), &["--listen", &lower]);
    assert_eq!(host_in_id(&lower), second.address);
    earlier.ok(&Request::send("t", 0, "after"));
    assert_eq!(bodies(first.connect().drain("t", 0, 0)), ["before", "after"]);
    eventually("the first has said so", || first.log().contains("another broker on this host"));
    first.stop(Signal::TERM);
}

#[test]
fn a_replica_relays_its_vip_port_to_the_primary() {
    let nodes = Nodes::formed();
    let primary = nodes.node(nodes.await_in_sync(3));
    for index in 0..3 {
        assert_eq!(host_in_id(&vip_of(nodes.node(index))), primary.address);
    }
}
