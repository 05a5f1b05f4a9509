//! Tests that watch a client's connection, or add to it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use kerolox::internals::model::MessageQueue;
use kerolox::internals::wire::request::{MOVE_OFFSETS, REGISTER_BROKER};
use kerolox::internals::wire::{Command, encode_offset_table};
use serde_json::json;

use super::site::{Site, start, take};
use crate::support::link::{Link, Request, take_frame};
use crate::support::process::Socket;

/// Passes frames between clients and one server.
#[derive(Default)]
struct Proxy {
    /// Locked for the whole of each frame that is written to one.
    clients: Mutex<Vec<TcpStream>>,
    /// The most requests that have arrived in one read.
    burst_max: AtomicUsize,
}

impl Proxy {
    fn start(port: TcpListener, server: &str) -> Arc<Proxy> {
        let (proxy, server) = (Arc::new(Proxy::default()), server.to_owned());
        let shared = proxy.clone();
        thread::spawn(move || {
            for client in port.incoming().flatten() {
                let server = Socket::to(&server).stream;
                client.set_nodelay(true).unwrap();
                shared.clients.lock().unwrap().push(client.try_clone().unwrap());
                let (up, down) = (shared.clone(), shared.clone());
                let (from, to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                thread::spawn(move || up.pass_requests(from, to));
                thread::spawn(move || down.pass_answers(server, client));
            }
        });
        proxy
    }

    fn pass_requests(&self, mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
        let (mut input, mut chunk) = (Vec::new(), vec![0; 64 << 10]);
        while let count @ 1.. = client.read(&mut chunk)? {
            input.extend_from_slice(&chunk[..count]);
            self.burst_max.fetch_max(std::iter::from_fn(|| take_frame(&mut input)).count(), SeqCst);
            server.write_all(&chunk[..count])?;
        }
        Ok(())
    }

    fn pass_answers(&self, mut server: TcpStream, mut client: TcpStream) -> io::Result<()> {
        loop {
            let mut length = [0; 4];
            server.read_exact(&mut length)?;
            let mut frame = [&length[..], &vec![0; u32::from_be_bytes(length) as usize]].concat();
            server.read_exact(&mut frame[4..])?;
            let _whole_frame = self.clients.lock().unwrap();
            client.write_all(&frame)?;
        }
    }
}

#[tokio::test]
async fn a_member_follows_a_reset_that_is_pushed_as_rocketmq_4_does() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let (broker, _directory) = start(&["--advertise", &port.local_addr().unwrap().to_string()]);
    let proxy = Proxy::start(port, &broker.address);
    let site = Site::at(&broker.name_server, 1).await;
    site.send_all(["a", "b", "c"]).await;
    let mut member = site.member().connect().await.unwrap();
    assert_eq!(take(&mut member, 3).await, ["a", "b", "c"]);

    let queue = MessageQueue { broker_name: "broker-a".into(), queue_id: 0, topic: site.topic.clone() };
    let mut notice = Vec::new();
    Command::oneway(&mut notice, MOVE_OFFSETS, 0)
        .text("topic", &site.topic)
        .text("group", &site.group)
        .body_with(|out| encode_offset_table(out, [(queue, 1)].into_iter(), None));
    for client in proxy.clients.lock().unwrap().iter_mut() {
        client.write_all(&notice).unwrap();
    }
    assert_eq!(take(&mut member, 2).await, ["b", "c"]);
}

/// With a round trip for each topic, 100,000 take minutes on any real network.
#[test]
fn a_list_of_many_topics_is_whole_and_does_not_wait_for_each_route_in_turn() {
    let (broker, _directory) = start(&[]);
    let names: Vec<_> = (0..2000).map(|number| format!("t{number:04}")).collect();
    let config = |name| json!({ "topicName": name, "perm": 6, "readQueueNums": 2, "writeQueueNums": 2 });
    let topics: BTreeMap<_, _> = names.iter().map(|name| (name, config(name))).collect();
    let register = Request::new(REGISTER_BROKER)
        .with("clusterName", "DefaultCluster")
        .with("brokerName", "b")
        .with("brokerId", 0)
        .with("brokerAddr", &broker.address)
        .body(json!({ "topicConfigSerializeWrapper": { "topicConfigTable": topics } }).to_string());
    let mut registration = Socket::to(&broker.name_server);
    registration.ok(&register);

    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = port.local_addr().unwrap().to_string();
    let proxy = Proxy::start(port, &broker.name_server);
    let table = broker.stdout(&["topic", "list", "--namesrv", &address]);
    assert!(table.lines().skip(1).map(|row| row.split(' ').next().unwrap()).eq(&names));
    assert!(proxy.burst_max.load(SeqCst) >= 16);
}
