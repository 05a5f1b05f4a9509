//! A broker's secret files, and clients that sign and speak TLS.

use std::fs;

use std::process::{Command, Output};
use std::time::Duration;

use kerolox::internals::client::Response;
use kerolox::internals::net::{Stream, Trust};
use kerolox::internals::wire::{Header, Signer};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::support::http;
use crate::support::link::{Link, take_frame};
use crate::support::process::{Broker, kerolox, serve};

pub const DENIED: i32 = 16;
const PATIENCE: Duration = Duration::from_secs(90);

/// Each account's secret is its name and then `-hunter2`.
pub const ACCOUNTS: &str = r#"
[accounts.root]
secret = "root-hunter2"
topics.admin = ["*"]
groups.admin = ["*"]
cluster = ["admin", "register", "accounts"]

[accounts.shop]
secret = "shop-hunter2"
topics.send = ["t", "shop-*"]

[accounts.worker]
secret = "worker-hunter2"
topics.consume = ["t"]
groups.consume = ["g"]

[accounts.rival]
secret = "rival-hunter2"
topics.admin = ["rival-*"]
groups.admin = ["rival-*"]

[accounts.watcher]
secret = "watcher-hunter2"
cluster = ["monitor"]

[accounts.nobody]
secret = "nobody-hunter2"
"#;

pub struct Site(TempDir);

impl Site {
    pub fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// Replaces the file at once, and returns its path.
    pub fn put(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        fs::write(self.path("new"), text).unwrap();
        fs::rename(self.path("new"), self.path(name)).unwrap();
        self.path(name)
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Makes `NAME.pem` and `NAME.key` as the docs do: self-signed, or signed by an earlier one.
    pub fn certify(&self, name: &str, host: &str, issuer: Option<&str>) -> [String; 2] {
        let [pem, key] = ["pem", "key"].map(|ending| self.path(&format!("{name}.{ending}")));
        let is_ca = if name == "ca" { "TRUE" } else { "FALSE" };
        let kind = if host.parse::<std::net::IpAddr>().is_ok() { "IP" } else { "DNS" };
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN={name} \
             -addext basicConstraints=critical,CA:{is_ca} -addext subjectAltName={kind}:{host} -out {name}.pem -keyout {name}.key{}",
            issuer.map_or(String::new(), |it| format!(" -CA {it}.pem -CAkey {it}.key"))
        );
        let made = Command::new("openssl").args(line.split(' ')).current_dir(&self.0).output();
        let made = made.expect("these tests need openssl");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        [pem, key]
    }

    pub fn trust(&self, name: &str) -> Trust {
        Trust::new(&self.get(&format!("{name}.pem"))).unwrap()
    }

    pub fn start(&self, args: &[&str]) -> Broker {
        Broker::start(self.path("data").as_ref(), &[&["--shards", "2"], args].concat())
    }

    pub fn start_with_accounts(&self, args: &[&str]) -> Broker {
        self.start(&[&["--acl-file", &self.put("acl.toml", ACCOUNTS)], args].concat())
    }

    pub fn fail_to_start(&self, args: &[&str]) -> Output {
        serve(kerolox(), self.path("data").as_ref(), args).output().unwrap()
    }
}

/// Has the broker's commands run as this account.
pub fn log_in(broker: &mut Broker, account: &str) {
    broker.variables.insert("KEROLOX_ACCESS_KEY", account.into());
    broker.variables.insert("KEROLOX_SECRET", format!("{account}-hunter2"));
}

pub fn http_get(broker: &Broker, path: &str, authorization: &str) -> String {
    http::answer(broker, path, &format!("Host: k\r\nAuthorization: {authorization}\r\n"))
}

/// Signs each write, which must be one frame.
pub struct Client {
    stream: Stream,
    runtime: Runtime,
    pub signer: Option<Signer>,
    received: Vec<u8>,
}

impl Client {
    pub fn open(address: &str, account: Option<&str>, trust: Option<&Trust>) -> std::io::Result<Client> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let stream = runtime.block_on(Stream::connect(address, trust))?;
        let signer = account.map(|name| Signer::new(name, &format!("{name}-hunter2")));
        Ok(Client { stream, runtime, signer, received: Vec::new() })
    }

    /// A plain connection from another loopback address than the usual one.
    pub fn dialling_from(source: &str, address: &str, account: &str) -> Client {
        let mut client = Client::of(address, account);
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(format!("{source}:0").parse().unwrap()).unwrap();
        client.stream =
            Stream::plain(client.runtime.block_on(socket.connect(address.parse().unwrap())).unwrap());
        client
    }

    pub fn of(address: &str, account: &str) -> Client {
        Client::open(address, Some(account), None).unwrap()
    }

    /// The next of the broker's own requests with this code.
    pub fn next_request(&mut self, code: i32) -> Response {
        let is_it = |frame: &Response| !frame.header.is_response() && frame.header.code == code;
        std::iter::from_fn(|| self.read()).find(is_it).unwrap()
    }
}

impl Link for Client {
    fn write(&mut self, bytes: &[u8]) {
        let mut frame = bytes.to_vec();
        self.signer.iter().for_each(|signer| signer.sign(&mut frame, 0, &mut Header::default()));
        self.runtime.block_on(self.stream.write_all(&frame)).unwrap();
    }

    fn read(&mut self) -> Option<Response> {
        loop {
            if let Some(frame) = take_frame(&mut self.received) {
                return Some(frame);
            }
            self.received.reserve(64 << 10);
            let read = async { timeout(PATIENCE, self.stream.read_buf(&mut self.received)).await };
            self.runtime.block_on(read).expect("the broker has stopped answering").ok().filter(|&n| n > 0)?;
        }
    }
}
