//! The options of `kerolox serve`. Each is a flag, a `KEROLOX_*` variable and a key of the config file, in that
//! order of precedence.

use std::ffi::OsString;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::{ByteSize, GIB, MIB};
use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, ValueEnum};

use super::rocketmq_files;
use crate::cluster::address;
use crate::message::{BODY_BYTES_MAX, DelayLevels};
use crate::model::broker::{RETENTION_BYTES_MIN, RETENTION_MIN};
use crate::model::names;
use crate::tier::TierUrl;
use crate::words;

const BOOLEAN: &str = "true|false";

/// The options as the operator gave them. A field's comment is its text in `--help`.
#[derive(Debug, Parser)]
#[command(about = None, long_about = None, mut_args = complete)]
pub struct Options {
    /// A TOML file whose keys are the names of these flags
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Where the log lives; it is created if need be
    #[arg(long, value_name = "DIR", default_value = "./kerolox-data")]
    pub data_dir: PathBuf,

    /// The broker's port, for producers and consumers
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:10911", value_parser = resolve)]
    pub listen: SocketAddr,

    /// A second port that serves as --listen does, for Java clients 4.3.0 to 4.5.0 and the dashboard [default: two below --listen]
    #[arg(long, value_name = "ADDR|off", value_parser = port)]
    pub vip_listen: Option<Port>,

    /// The name server's port, which is the address that clients are given
    #[arg(long, value_name = "ADDR|off", default_value = "127.0.0.1:9876", value_parser = port)]
    pub namesrv_listen: Port,

    /// The port for the gRPC SDKs of RocketMQ 5, with TLS or without [default: 127.0.0.1:8081, if that is free]
    #[arg(long, value_name = "ADDR|off", value_parser = port)]
    pub grpc_listen: Option<Port>,

    /// The port for the console, /metrics, /healthz and /readyz
    #[arg(long, value_name = "ADDR|off", default_value = "127.0.0.1:9878", value_parser = port)]
    pub http_listen: Port,

    /// The broker's address in routes [default: the one on which each client reached us]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    pub advertise: Option<String>,

    /// Outside name servers to register with, Apache's included
    #[arg(short, long, value_name = "ADDR,...", value_parser = addresses)]
    pub namesrv: Option<Addresses>,

    /// The cluster in which routes and tools list this broker
    #[arg(long, value_name = "NAME", default_value = "DefaultCluster", value_parser = name)]
    pub cluster_name: String,

    /// This broker's name in routes; broadcast consumers keep their offsets under it
    #[arg(long, value_name = "NAME", default_value = "broker-a", value_parser = name)]
    pub broker_name: String,

    /// Take over from the RocketMQ broker of the same name: serve no client, and stay out of --namesrv, until `kerolox migrate cut-over`
    #[arg(long, value_name = BOOLEAN, default_value = "false", num_args = 0..=1, default_missing_value = "true")]
    pub await_cut_over: bool,

    /// Threads that own connections and queues [default: one less than the cores]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=256))]
    pub shards: Option<usize>,

    /// The memory budget [default: 1GiB, or three quarters of a lower cgroup limit]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,

    /// When a send is answered
    #[arg(long, value_enum, default_value = "sync")]
    pub durability: Durability,

    /// How the disk is reached; messages are as safe either way
    #[arg(long, value_enum, default_value = "auto")]
    pub io: Io,

    /// The size of the log's files, fixed when the log is created [default: 128MiB, less on little memory]
    #[arg(long, value_name = "SIZE", value_parser = segment_size)]
    pub segment_size: Option<usize>,

    /// How long messages are kept, consumed or not, unless their topic has a retention of its own
    #[arg(long, value_name = "TIME", default_value = "72h", value_parser = retention)]
    pub retention: Duration,

    /// Drop the oldest messages, consumed or not, when the log is larger than this
    #[arg(long, value_name = "SIZE", value_parser = retention_size)]
    pub retention_size: Option<u64>,

    /// The port for the other nodes of a cluster [default: 127.0.0.1:10912]
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    pub peer_listen: Option<SocketAddr>,

    /// Where the other nodes dial that port; on a voter it is one of --peers [default: the one of --peers that leads here]
    #[arg(long, value_name = "HOST:PORT", value_parser = address::parse)]
    pub peer_advertise: Option<String>,

    /// The peer ports of the cluster's voters, usually three; names are looked up at each dial
    #[arg(long, value_name = "HOST:PORT,...", value_parser = peers)]
    pub peers: Option<Addresses>,

    /// In a cluster, the fewest copies on which a send is synced before its answer
    #[arg(long, value_name = "N", default_value = "2", value_parser = RangedU64ValueParser::<usize>::new().range(1..=9))]
    pub min_in_sync: usize,

    /// Vote, and hold no messages
    #[arg(long, value_name = BOOLEAN, default_value = "false", num_args = 0..=1, default_missing_value = "true")]
    pub witness: bool,

    /// How long a node that is told to stop goes on relaying for clients that still use its address
    #[arg(long, value_name = "TIME", default_value = "35s", value_parser = words::time::duration)]
    pub relay_grace: Duration,

    /// Whether a send to a topic that does not exist creates it
    #[arg(long, value_name = BOOLEAN, default_value = "true")]
    pub auto_create_topics: bool,

    /// A new "last offset" group reads a queue from its start while its first message is younger; 0s for never
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = words::time::duration)]
    pub young_queue_age: Duration,

    /// How long a resize waits for a consumer that does not pull a new queue, does not answer or has vanished
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = words::time::duration)]
    pub resize_grace: Duration,

    /// How often a producer is asked about a transaction that has no verdict
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = check_interval)]
    pub transaction_check_interval: Duration,

    /// The delay of each level, for delayed messages and retries, as in RocketMQ's messageDelayLevel
    #[arg(long, value_name = "TIMES", default_value_t, value_parser = DelayLevels::parse)]
    pub delay_levels: DelayLevels,

    /// The largest body of a message or a batch
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = message_size)]
    pub max_message_size: usize,

    /// How log lines are written to standard error
    #[arg(long, value_enum, default_value = "text")]
    pub log_format: LogFormat,

    /// Keep the log's history in S3 or in a directory. S3's server and keys come from the AWS_* variables
    #[arg(long, value_name = "s3://BUCKET/PREFIX|file:///DIR", value_parser = TierUrl::parse, help_heading = "Tier")]
    pub tier_url: Option<TierUrl>,
    /// How long messages that are in the tier stay on the disk too [default: 2h]
    #[arg(long, value_name = "TIME", value_parser = retention, help_heading = "Tier")]
    pub local_retention: Option<Duration>,
    /// Drop from the disk the oldest messages that are in the tier, when the log there is larger than this
    #[arg(long, value_name = "SIZE", value_parser = retention_size, help_heading = "Tier")]
    pub local_retention_size: Option<u64>,
    /// Upload a segment this long after its first change, even if it is not full [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = retention, help_heading = "Tier")]
    pub tier_interval: Option<Duration>,
    /// Start even though a port beyond loopback has no accounts, peer secret or token, and so is open to anyone
    #[arg(long, value_name = BOOLEAN, default_value = "false", num_args = 0..=1, default_missing_value = "true", help_heading = "Security")]
    pub allow_anonymous: bool,

    /// The accounts and their rights, in TOML. With it, every request must be signed
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub acl_file: Option<PathBuf>,

    /// Whether the clients' ports take TLS; the gRPC port always does [default: enforcing with --tls-cert, or else off]
    #[arg(long, value_enum, help_heading = "Security")]
    pub tls: Option<TlsMode>,

    /// This node's certificate, and then the rest of its chain, in PEM
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_key: Option<PathBuf>,

    /// In a cluster, the certificates that vouch for the other nodes [default: --tls-cert]
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_ca: Option<PathBuf>,

    /// The certificates that vouch for clients, in PEM; an account can then ask for a client certificate
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub tls_client_ca: Option<PathBuf>,

    /// A secret that all the nodes of a cluster have, and prove to each other
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_secret_file: Option<PathBuf>,

    /// Encrypt the links between the nodes of a cluster
    #[arg(long, value_name = BOOLEAN, default_value = "false", num_args = 0..=1, default_missing_value = "true", help_heading = "Security")]
    pub peer_tls: bool,

    /// A token that the console and /metrics ask for
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub http_token_file: Option<PathBuf>,

    /// The account as which to register with --namesrv
    #[arg(long, value_name = "KEY", help_heading = "Security")]
    pub namesrv_access_key: Option<String>,

    /// That account's secret
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub namesrv_secret_file: Option<PathBuf>,

    /// Use TLS to --namesrv, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub namesrv_ca_file: Option<PathBuf>,
}

/// Which connections the broker's port and the name server's take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TlsMode {
    /// Plain connections only
    Off,
    /// Both kinds, on the same ports
    Permissive,
    /// TLS only
    Enforcing,
}

/// When a send is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Durability {
    /// Once it is synced to disk
    Sync,
    /// Once it is written; a power cut can lose the last answered sends
    Async,
}

/// How the disk is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Io {
    /// Through io_uring where it is available, and else through threads
    Auto,
    /// Through io_uring, or the broker does not start
    Uring,
    /// Through a few threads that make blocking calls
    Threads,
}

/// How log lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    /// A message, then key=value fields
    Text,
    /// One object on each line
    Json,
}

/// The address of a port that can be switched off, which is `None`.
#[derive(Clone, Copy, Debug)]
pub struct Port(pub Option<SocketAddr>);

/// A list of `HOST:PORT`, not yet resolved.
#[derive(Clone, Debug, Default)]
pub struct Addresses(pub Vec<String>);

impl Options {
    pub fn peer_listen(&self) -> SocketAddr {
        self.peer_listen.unwrap_or(([127, 0, 0, 1], 10912).into())
    }

    pub fn serves_grpc(&self) -> bool {
        !matches!(self.grpc_listen, Some(Port(None)))
    }

    pub fn tls_mode(&self) -> TlsMode {
        self.tls.unwrap_or(if self.tls_cert.is_some() { TlsMode::Enforcing } else { TlsMode::Off })
    }

    /// Fills in from the config file whatever `matches` has from neither a flag nor a variable.
    pub fn resolve(matches: &ArgMatches) -> Result<Options> {
        let options = Options::from_arg_matches(matches)?;
        let Some(path) = &options.config else { return Ok(options) };
        let mut words =
            read_config(path).with_context(|| format!("in the config file {}", path.display()))?;
        for argument in Options::command().get_arguments() {
            let (id, flag) = (argument.get_id().as_str(), argument.get_long().unwrap_or_default());
            if matches.value_source(id) == Some(ValueSource::CommandLine) {
                words.extend(matches.get_raw(id).into_iter().flatten().map(|value| word(flag, value)));
            } else if matches.value_source(id) == Some(ValueSource::EnvVariable) {
                words
                    .retain(|other| !other.as_encoded_bytes().starts_with(word(flag, "").as_encoded_bytes()));
            }
        }
        parse(words)
    }
}

/// Adds what options have in common: `--data-dir` is also `KEROLOX_DATA_DIR`, and a boolean takes a value.
fn complete(option: Arg) -> Arg {
    let variable = format!("KEROLOX_{}", option.get_id().as_str().to_uppercase());
    let option = option.env(variable);
    if option.get_value_names().is_some_and(|names| names == [BOOLEAN]) {
        return option
            .action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .hide_possible_values(true);
    }
    option
}

/// A later word overrides an earlier one.
fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Options> {
    let matches =
        Options::command().no_binary_name(true).args_override_self(true).try_get_matches_from(words);
    let first_paragraph = |error: clap::Error| {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        anyhow!(lines.map(str::trim).collect::<Vec<_>>().join(" "))
    };
    Ok(Options::from_arg_matches(&matches.map_err(first_paragraph)?)?)
}

fn word(flag: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    [format!("--{flag}=").as_ref(), value.as_ref()].into_iter().collect()
}

/// The file's settings as flags, each one checked.
fn read_config(path: &Path) -> Result<Vec<OsString>> {
    let bytes = std::fs::read(path)?;
    rocketmq_files::refuse(&bytes)?;
    let text = String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8: save it as UTF-8"))?;
    let command = Options::command();
    let known: Vec<_> =
        command.get_arguments().filter_map(|a| a.get_long()).filter(|&f| f != "config").collect();
    let (mut words, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in text.parse::<toml::Table>()? {
        let flag = key.replace('_', "-");
        if !known.contains(&&*flag) {
            bail!("unknown key {key:?}: remove it, or use one of {}", known.join(", "));
        } else if seen.contains(&flag) {
            bail!("key {flag} is set twice");
        }
        let plain = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let text = match &value {
            toml::Value::Array(items) if matches!(&*flag, "namesrv" | "peers" | "delay-levels") => {
                items.iter().map(plain).collect::<Vec<_>>().join(",")
            }
            toml::Value::Array(_) | toml::Value::Table(_) => bail!("key {key} takes a single value"),
            single => plain(single),
        };
        parse([word(&flag, &text)]).with_context(|| format!("key {key}"))?;
        words.push(word(&flag, &text));
        seen.push(flag);
    }
    Ok(words)
}

/// Looks up `HOST:PORT`.
pub fn resolve(text: &str) -> Result<SocketAddr, String> {
    let found = host_and_port(text)?.to_socket_addrs().map_err(|error| error.to_string())?;
    // IPv4 first: C++ clients misread a message whose store host is IPv6.
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".into())
}

fn port(text: &str) -> Result<Port, String> {
    Ok(Port(if text == "off" { None } else { Some(resolve(text)?) }))
}

pub fn host_and_port(text: &str) -> Result<String, String> {
    let is_host = |host: &str| {
        !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_:[]%".contains(&b))
    };
    match text.trim().rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(text.trim().to_owned()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:9876".into()),
    }
}

/// Parses addresses with `,` or `;` between them.
pub fn addresses(text: &str) -> Result<Addresses, String> {
    let items = text.split([',', ';']).filter(|item| !item.trim().is_empty());
    items.map(host_and_port).collect::<Result<_, _>>().map(Addresses)
}

fn peers(text: &str) -> Result<Addresses, String> {
    let items = text.split([',', ';']).filter(|item| !item.trim().is_empty());
    items.map(address::parse).collect::<Result<_, _>>().map(Addresses)
}

fn name(text: &str) -> Result<String, String> {
    // The cluster's name becomes part of a topic's.
    match names::check_topic(&names::reply_topic(&text.replace('.', "_"))) {
        Ok(_) if !text.is_empty() => Ok(text.to_owned()),
        _ => Err("expected up to 115 letters, digits, dots, _ and -".into()),
    }
}

pub fn size(text: &str) -> Result<u64, String> {
    text.trim()
        .parse()
        .map(|size: ByteSize| size.0)
        .map_err(|_| "expected a size, such as 512MiB or 2GiB".into())
}

fn segment_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes if (16 * MIB..=GIB).contains(&bytes) && bytes.is_multiple_of(MIB) => Ok(bytes as usize),
        _ => Err("expected a whole number of MiB from 16MiB to 1GiB".into()),
    }
}

/// The last 64 KiB of the 8 MiB are kept for a message's properties and its header.
fn message_size(text: &str) -> Result<usize, String> {
    match size(text)? {
        bytes if (1024..=8 * MIB).contains(&bytes) => Ok(BODY_BYTES_MAX.min(bytes as usize)),
        _ => Err("expected 1KiB to 8MiB".into()),
    }
}

/// A bare number, or 0 meant as "no limit", would drop nearly everything.
pub fn retention_size(text: &str) -> Result<u64, String> {
    let bytes = size(text)?;
    if bytes < RETENTION_BYTES_MIN {
        Err("expected 16MiB or more; leave it out for no limit".into())
    } else {
        Ok(bytes)
    }
}

pub fn retention(text: &str) -> Result<Duration, String> {
    let time = words::time::duration(text)?;
    if time < RETENTION_MIN { Err("expected 1s or more, such as 72h".into()) } else { Ok(time) }
}

fn check_interval(text: &str) -> Result<Duration, String> {
    let time = words::time::duration(text)?;
    if (1..=86_400).contains(&time.as_secs()) { Ok(time) } else { Err("expected 1s to 24h".into()) }
}
