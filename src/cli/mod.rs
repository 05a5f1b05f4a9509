//! The command line: parse, call, print.

mod bench;
mod cluster;
mod consume;
mod group;
mod latency;
mod logging;
mod print;
mod resize;
mod send;
mod status;
mod topic;

use std::process::ExitCode;

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::client::{self, Cluster};
use crate::server::options::{Addresses, LogFormat, Options, addresses};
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
    /// Show how long each stage of a send and of a pull takes inside the broker
    Latency(latency::Latency),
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
    if matches.subcommand_name() != Some("serve") {
        logging::init(LogFormat::Text);
    }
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
            let options = Options::resolve(matches)?;
            logging::init(options.log_format);
            crate::server::serve(options).await
        }
        Command::Topic(command) => command.run().await,
        Command::Group(command) => command.run().await,
        Command::Cluster(command) => command.run().await,
        Command::Send(command) => command.run().await,
        Command::Consume(command) => command.run().await,
        Command::Bench(command) => command.run().await,
        Command::Latency(command) => command.run().await,
    }
}
