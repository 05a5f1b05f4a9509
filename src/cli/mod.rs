//! The command line: parse, call, print.

mod bench;
mod cluster;
mod consume;
mod group;
mod print;
mod resize;
mod send;
mod status;
mod topic;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::client::{self, Cluster};
use crate::server::options::{Addresses, Options, addresses};
use crate::wire::code::response;

/// A message broker for stock Apache RocketMQ clients that syncs every message to disk.
#[derive(Parser)]
#[command(name = "kerolox", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker and its name server
    Serve(Box<Options>),
    /// Create, resize, list, describe and delete topics
    #[command(subcommand)]
    Topic(topic::Command),
    /// List, describe, reset and delete consumer groups
    #[command(subcommand)]
    Group(group::Command),
    /// Show a cluster, move a primary, replace a voter
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Send a message, or one for each line of standard input
    Send(send::Send),
    /// Print a topic's messages, without joining a group
    Consume(consume::Consume),
    /// Measure the rate and latency of sends
    Bench(bench::Bench),
}

/// What every command but `serve` takes.
#[derive(Args)]
struct Common {
    /// Name servers, with , or ; between them
    #[arg(long, env = "NAMESRV_ADDR", value_name = "ADDR,...", default_value = "127.0.0.1:9876", value_parser = addresses)]
    namesrv: Addresses,

    /// Print JSON, one value on each line
    #[arg(long)]
    json: bool,
}

impl Common {
    fn cluster(&self) -> Cluster {
        Cluster::new(self.namesrv.0.clone())
    }
}

pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    // glommio warns of IO buffers that we do not use, and openraft of every message to a node that is down.
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new("info,glommio=error,openraft=off"));
    let subscriber =
        tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    subscriber.with_ansi(io::stderr().is_terminal()).log_internal_errors(false).init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(&matches))) else {
        return ExitCode::SUCCESS;
    };
    if error.is::<print::ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    match error.downcast_ref() {
        Some(client::Error::Unreachable { .. }) => {
            eprintln!("Is a broker running? Start one with `kerolox serve`, or name another with --namesrv.");
        }
        Some(error) if error.has_code(response::TOPIC_NOT_EXIST) => {
            eprintln!("See the topics with `kerolox topic list`, or create one with `kerolox topic create`.");
        }
        Some(error) if error.has_code(response::GROUP_NOT_EXIST) => {
            eprintln!("See the groups with `kerolox group list`.");
        }
        _ => {}
    }
    ExitCode::FAILURE
}

async fn run(matches: &ArgMatches) -> anyhow::Result<()> {
    match Cli::from_arg_matches(matches)?.command {
        Command::Serve(_) => {
            let matches = matches.subcommand().map_or(matches, |(_, serve)| serve);
            crate::server::serve(Options::resolve(matches)?).await
        }
        Command::Topic(command) => command.run().await,
        Command::Group(command) => command.run().await,
        Command::Cluster(command) => command.run().await,
        Command::Send(command) => command.run().await,
        Command::Consume(command) => command.run().await,
        Command::Bench(command) => command.run().await,
    }
}
