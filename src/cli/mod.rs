//! The command line. Each command parses its flags, calls the client or the log, and prints the result.
//!
//! A new command gets a file here, a variant in [`Command`] and an arm in [`run`]. The comments on clap's fields and
//! variants are the text of `--help`.

mod account;
mod advice;
mod bench;
mod broker;
mod cluster;
mod completeness;
mod confirm;
mod consume;
mod credentials;
mod data_dir;
mod dlq;
mod doctor;
mod group;
mod health;
mod help;
mod interrupt;
mod latency;
mod log;
mod logging;
mod message;
mod migrate;
mod print;
mod progress;
mod retention;
mod send;
mod stored;

mod topic;

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use credentials::Credentials;
use help::examples;

use crate::client::{Cluster, Scope};
use crate::server::config::options::{Addresses, LogFormat, Options, addresses};

/// A message broker for stock Apache RocketMQ clients that syncs every message to disk.
#[derive(Parser)]
#[command(name = "kerolox", version, after_help = examples(&[
    ("Run a broker", "kerolox serve"),
    ("Send it a message", "kerolox send orders hello"),
    ("Read that back", "kerolox consume orders --to-end"),
]))]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// The commands of `kerolox`.
#[derive(Subcommand)]
enum Command {
    /// Run a broker and its name server
    #[command(after_help = examples(&[
        ("On loopback, with its log in ./kerolox-data", "kerolox serve"),
        ("For other machines, on a network that is trusted", "kerolox serve --listen 0.0.0.0:10911 --namesrv-listen 0.0.0.0:9876 --allow-anonymous"),
        ("With accounts and TLS", "kerolox serve --acl-file acl.toml --tls-cert cert.pem --tls-key key.pem"),
        ("With the settings in a file", "kerolox serve --config /etc/kerolox/kerolox.toml"),
    ]))]
    Serve(Box<Options>),
    /// Create, update, resize, list, describe and delete topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// List, describe, reset and delete consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// List, create, update and delete the accounts in the log
    #[command(subcommand)]
    Account(account::Command),
    /// Change a running broker's retention, or drain it
    #[command(subcommand)]
    Broker(broker::Command),
    /// Move a RocketMQ broker here, with its history and its clients
    #[command(subcommand)]
    Migrate(migrate::Command),
    /// Show a cluster, move a primary, replace a voter
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Send a message, or one for each line of a file or of standard input
    Send(send::SendCommand),
    /// Print a topic's messages, without joining a group
    Consume(consume::Consume),
    /// Find messages by id or key
    Message(message::Message),
    /// List a group's dead letters, and send them again
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Check, print or repair a data directory, without a broker
    #[command(subcommand)]
    Log(log::Command),
    /// Check that this machine and its disk are fit for a broker
    Doctor(doctor::Doctor),
    /// Ask the broker on this machine whether it is healthy, or ready
    Health(health::Health),
    /// Print a script that completes these commands in a shell
    #[command(after_help = examples(&[
        ("bash", "kerolox completions bash > ~/.local/share/bash-completion/completions/kerolox"),
        ("zsh, into a directory of $fpath", "kerolox completions zsh > ~/.zfunc/_kerolox"),
        ("fish", "kerolox completions fish > ~/.config/fish/completions/kerolox.fish"),
    ]))]
    Completions { shell: clap_complete::Shell },
    /// Measure throughput and latency, and draw a report
    Bench(Box<bench::Bench>),
    /// Show how long each stage of a send and of a pull takes inside the broker
    Latency(latency::Latency),
}

/// The flags of every command that talks to a broker.
#[derive(Args)]
pub struct Common {
    /// Name servers, with , or ; between them
    #[arg(short, long, env = "NAMESRV_ADDR", value_name = "ADDR,...", default_value = "127.0.0.1:9876", value_parser = addresses)]
    namesrv: Addresses,

    /// Only this cluster's brokers. If the name server lists several clusters, a change needs this or --broker
    #[arg(long, env = "KEROLOX_CLUSTER", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    cluster: Option<String>,

    /// Only the broker with this name
    #[arg(long, env = "KEROLOX_BROKER", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    broker: Option<String>,

    /// Print JSON, one value on each line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    credentials: Credentials,
}

impl Common {
    fn cluster(&self) -> anyhow::Result<Cluster> {
        let scope = Scope { cluster: self.cluster.clone(), broker: self.broker.clone() };
        Ok(Cluster::new(self.namesrv.0.clone(), self.credentials.security()?).scoped(scope))
    }
}

/// The arguments of a command that takes nothing but the name of a topic or of a group.
#[derive(Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    common: Common,
}

/// The arguments of a command that deletes a topic, a group or an account.
#[derive(Args)]
pub struct Deletion {
    name: String,
    #[command(flatten)]
    consent: confirm::Consent,
    #[command(flatten)]
    common: Common,
}

/// Runs the command on the command line. An error goes to standard error, followed by advice if there is any.
pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    // `serve` sets up logging once it has read its options.
    if matches.subcommand_name() != Some("serve") {
        logging::init(LogFormat::Text);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(&matches));
        // This closes the sockets, and does not wait for a thread that a stalled disk holds.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    if error.is::<print::StdoutClosed>() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", print::escaped_lines(&format!("{error:#}")));
    if let Some(advice) = advice::for_error(&error) {
        eprintln!("{advice}");
    }
    ExitCode::FAILURE
}

async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    match Cli::from_arg_matches(matches)?.command {
        Command::Serve(_) => {
            let matches = matches.subcommand_matches("serve").expect("the command is serve");
            let options = Options::resolve(matches)?;
            logging::init(options.log_format);
            crate::server::serve(options).await
        }
        Command::Topic(command) => command.run().await,
        Command::Group(command) => command.run().await,
        Command::Account(command) => command.run().await,
        Command::Broker(command) => command.run().await,
        Command::Migrate(command) => command.run().await,
        Command::Cluster(command) => command.run().await,
        Command::Send(command) => command.run().await,
        Command::Consume(command) => command.run().await,
        Command::Message(command) => command.run().await,
        Command::Dlq(command) => command.run().await,
        Command::Log(command) => command.run().await,
        Command::Doctor(command) => command.run().await,
        Command::Health(command) => command.run().await,
        Command::Completions { shell } => help::print_completions(shell, Cli::command()),
        Command::Bench(command) => command.run().await,
        Command::Latency(command) => command.run().await,
    }
}
