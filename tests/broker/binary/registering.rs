//! What a group's primaries tell an outside name server when the role moves.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use kerolox::internals::wire::Command;
use kerolox::internals::wire::request::REGISTER_BROKER;
use serde_json::Value;

use super::nodes::Nodes;
use crate::support::link::take_frame;
use crate::support::process::eventually;

/// A name server that accepts every request, and records the registrations.
#[derive(Default)]
struct Recorder {
    /// The broker's address and its `stateVersion`, in the order of arrival.
    registrations: Mutex<Vec<(String, u64)>>,
    connections: Mutex<Vec<TcpStream>>,
}

impl Recorder {
    /// Returns it with its address.
    fn start() -> (Arc<Recorder>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (recorder, address) = (Arc::new(Recorder::default()), listener.local_addr().unwrap().to_string());
        let accepting = recorder.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                accepting.connections.lock().unwrap().push(stream.try_clone().unwrap());
                let recorder = accepting.clone();
                std::thread::spawn(move || recorder.serve(stream));
            }
        });
        (recorder, address)
    }

    fn serve(&self, mut stream: TcpStream) {
        let (mut input, mut chunk) = (Vec::new(), [0; 4096]);
        while let Ok(count @ 1..) = stream.read(&mut chunk) {
            input.extend_from_slice(&chunk[..count]);
            while let Some(request) = take_frame(&mut input) {
                if request.header.code == REGISTER_BROKER {
                    let address = request.header.fields.field("brokerAddr").text().unwrap().to_owned();
                    let body: Value = serde_json::from_slice(&request.body).unwrap();
                    let version = &body["topicConfigSerializeWrapper"]["dataVersion"]["stateVersion"];
                    self.registrations.lock().unwrap().push((address, version.as_u64().unwrap()));
                }
                let mut response = Vec::new();
                Command::response(&mut response, 0, request.header.opaque).finish();
                let _ = stream.write_all(&response);
            }
        }
    }

    fn registrations(&self) -> Vec<(String, u64)> {
        self.registrations.lock().unwrap().clone()
    }

    /// Forgets all and closes every connection, so that whoever still registers does so again within a second.
    fn restart(&self) {
        self.registrations.lock().unwrap().clear();
        for stream in self.connections.lock().unwrap().drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

#[test]
fn a_primary_registers_with_its_epoch_and_a_former_one_does_not_register() {
    let (name_server, address) = Recorder::start();
    let mut nodes = Nodes::new();
    (0..3).for_each(|index| nodes.start(index, &["--namesrv", &address]));
    let await_registration = || {
        let primary = nodes.await_in_sync(3);
        let expected = (nodes.node(primary).address.clone(), nodes.status(primary).groups[0].epoch);
        eventually("the primary registers its epoch", || name_server.registrations().contains(&expected));
        expected
    };
    let (former, former_epoch) = await_registration();

    nodes.node(0).stdout(&["cluster", "handover", "broker-a"]);
    // The former primary keeps its route for some seconds, and this is within them.
    name_server.restart();
    let (successor, epoch) = await_registration();
    assert!(successor != former && epoch > former_epoch);
    // Two more rounds give the former primary as much time to come back as its successor needs.
    for _ in 0..2 {
        assert!(name_server.registrations().iter().all(|(address, _)| *address == successor));
        name_server.restart();
        await_registration();
    }
}
