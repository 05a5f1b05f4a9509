//! `kerolox bench`: runs workloads, prints their results, and combines saved results into a report.

mod file;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};

use self::settings::{Plan, Settings};
use super::help::examples;
use super::{Common, print, progress};
use crate::bench::report::{self, OutputFiles, RunGroup};
use crate::bench::{self, PROGRESS_STEPS, Run};

/// The most runs that one command takes. All of them are kept in memory.
const RUNS_MAX: usize = 1000;

const EXAMPLES: &[(&str, &str)] = &[
    ("A closed loop, with 1,024 sends in flight", "kerolox bench"),
    ("An open loop, timed to a consumer", "kerolox bench --mode end-to-end --rate 10000"),
    ("A ladder of rates, each three times", "kerolox bench --rate 5000,10000,20000 --repeat 3"),
    ("A fleet of services, over 100 topics", "kerolox bench --connections 256 --in-flight 256 --topics 100"),
    ("Three groups that read live", "kerolox bench --mode end-to-end --groups 3 --size 128..4KiB"),
    ("Fill a topic, then drain it", "kerolox bench --mode backlog --backlog 4GiB"),
    (
        "From a file, with a report",
        "kerolox bench perf/workloads/batch-32.toml --label Kerolox --out results",
    ),
];

const REPORT_EXAMPLES: &[(&str, &str)] = &[
    ("Measure one broker", "kerolox bench --label Kerolox --json > ours.json"),
    ("And another", "kerolox bench --label RocketMQ --json --namesrv 127.0.0.1:29876 > theirs.json"),
    ("Overlay them", "kerolox bench report ours.json theirs.json --html both.html"),
];

/// The arguments of `kerolox bench`.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, after_help = examples(EXAMPLES))]
pub struct Bench {
    #[command(subcommand)]
    command: Option<Command>,
    /// A TOML file whose keys are the workload flags. Flags win over it
    #[arg(value_name = "WORKLOAD")]
    file: Option<PathBuf>,
    /// Save JSON, HdrHistogram's .hlog and .hgrm, and an HTML report in this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    #[command(flatten, next_help_heading = "Workload")]
    settings: Settings,
}

/// The subcommands of `kerolox bench`.
#[derive(Subcommand)]
enum Command {
    /// Overlay saved runs in one HTML report
    #[command(after_help = examples(REPORT_EXAMPLES))]
    Report {
        /// What `bench` wrote with --json or --out
        #[arg(required = true, value_name = "RESULTS.json")]
        files: Vec<PathBuf>,
        /// The page to write
        #[arg(long, value_name = "FILE", default_value = "report.html")]
        html: PathBuf,
        /// Print JSON: a line for each set of repeats
        #[arg(long)]
        json: bool,
    },
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        if let Some(Command::Report { files, html, json }) = &self.command {
            return write_report(files, html, *json);
        }
        let plan = self.settings.clone().plan(self.file.as_deref())?;
        let mut output =
            self.out.as_ref().map(|out| OutputFiles::create(out, &plan.workloads[0])).transpose()?;
        let mut runs = Vec::new();
        // What was measured before a failure is still shown.
        let outcome = self.run_all(&plan, &mut output, &mut runs).await;
        if runs.is_empty() {
            return outcome;
        }
        let groups = report::groups(&runs)?;
        let page = output.map(|output| output.path("html"));
        if let Some(page) = &page {
            report::write_page(page, &groups)?;
        }
        if !self.common.json {
            print::ignore_closed(print_tables(&groups, page.as_deref()))?;
        }
        warn(groups.iter().flat_map(report::warnings));
        let faults: Vec<_> = groups.iter().flat_map(report::faults).map(|it| print::escaped(&it)).collect();
        if outcome.is_ok() && !faults.is_empty() {
            bail!("{}", faults.join("\n"));
        }
        warn(groups.iter().flat_map(report::faults));
        outcome
    }

    /// Runs every rate once before it repeats any, so that a slow period of the machine does not fall on one rate alone.
    async fn run_all(
        &self,
        plan: &Plan,
        output: &mut Option<OutputFiles>,
        runs: &mut Vec<Run>,
    ) -> Result<()> {
        let cluster = self.common.cluster()?;
        let total = plan.repeats as usize * plan.workloads.len();
        ensure!(total <= RUNS_MAX, "that makes {total} runs, and the limit is {RUNS_MAX}: lower --repeat");
        let order = (1..=plan.repeats).flat_map(|repeat| plan.workloads.iter().map(move |it| (repeat, it)));
        for (index, (repeat, workload)) in order.enumerate() {
            let bar = progress::steps(PROGRESS_STEPS, format!("Run {} of {total}", index + 1));
            let measurements = bench::run(&cluster, workload, &bar).await?;
            drop(bar);
            for mut measured in measurements {
                let run = &mut measured.run;
                if runs.is_empty()
                    && plan.queues.is_some_and(|asked| !run.params.queues.is_multiple_of(asked as usize))
                {
                    let topic = &workload.topic;
                    let queues = print::count(run.params.queues as u64, "queue");
                    warn([format!(
                        "topic {topic} exists already, with {queues}: for --queues, name a new --topic"
                    )]);
                }
                if repeat > 1 && repeat == plan.repeats {
                    let repeats: Vec<_> =
                        runs.iter().chain([&*run]).filter(|it| it.params == run.params).collect();
                    run.spread = report::spreads(&repeats);
                }
                if let Some(output) = output {
                    output.add(&measured, repeat)?;
                }
                if self.common.json {
                    print::ignore_closed(print::json(&measured.run))?;
                }
                runs.push(measured.run);
            }
        }
        Ok(())
    }
}

fn write_report(files: &[PathBuf], html: &Path, json: bool) -> Result<()> {
    let mut runs = Vec::new();
    for file in files {
        runs.extend(report::read_runs(file)?);
        ensure!(runs.len() <= RUNS_MAX, "a report takes {RUNS_MAX} runs at most: name fewer files");
    }
    ensure!(
        html.extension().is_none_or(|ending| ending != "json"),
        "--html would overwrite {}: give it a name such as report.html",
        html.display()
    );
    let groups = report::groups(&runs)?;
    report::write_page(html, &groups)?;
    if json {
        groups.iter().try_for_each(print::json)?;
    } else {
        print_tables(&groups, Some(html))?;
    }
    warn(groups.iter().flat_map(|group| [report::faults(group), report::warnings(group)].concat()));
    Ok(())
}

fn print_tables(groups: &[RunGroup], page: Option<&Path>) -> Result<()> {
    print::table(report::THROUGHPUT_HEADER, groups.iter().map(report::throughput_row))?;
    print::line("")?;
    print::table(report::LATENCY_HEADER, groups.iter().flat_map(report::latency_rows))?;
    let failovers: Vec<_> = groups.iter().flat_map(report::failover_rows).collect();
    if !failovers.is_empty() {
        print::line("")?;
        print::table(report::FAILOVER_HEADER, failovers)?;
    }
    if let Some(page) = page {
        print::line(format!("\nSaved {}.", page.display()))?;
    }
    Ok(())
}

fn warn(lines: impl IntoIterator<Item = String>) {
    for line in lines {
        eprintln!("warning: {}", print::escaped(&line));
    }
}
