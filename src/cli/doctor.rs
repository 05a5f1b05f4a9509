//! `kerolox doctor`: checks that this machine and its disk can run a broker.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::credentials::Credentials;
use super::data_dir::DataDir;
use super::help::examples;
use super::print::{self, row};
use super::progress;
use crate::client::{self, Cluster, no_fields};
use crate::log::{Directory, SEGMENT_BYTES_DEFAULT};
use crate::model::Problem;
use crate::model::broker::BrokerReport;
use crate::runtime::host;
use crate::runtime::io_path::{self, NoUring};
use crate::runtime::probe::{Medium, Scratch, Volume};
use crate::runtime::read_only::ReadOnlyDisk;
use crate::server::config::options::{Io, Options, Port};
use crate::server::config::peer_checks::{self, Finding};
use crate::tier::{Bucket, TierUrl};
use crate::wire::request;

/// A spinning disk takes longer than this, and an SSD or a cloud volume less.
const SYNC_SLOW: Duration = Duration::from_millis(5);
const SYNC_STALL: Duration = Duration::from_secs(1);
/// The checks of the disk take a second or two. A broker calls a disk stalled after 6 s.
const DISK_CHECKS_MAX: Duration = Duration::from_secs(15);
const OPEN_FILES_AMPLE: u64 = 4096;

/// The arguments of `kerolox doctor`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("Before the first start, as the broker's user", "kerolox doctor --data-dir /var/lib/kerolox"),
    ("For a broker's settings", "kerolox doctor --config /etc/kerolox/kerolox.toml"),
]))]
pub struct Doctor {
    #[command(flatten)]
    data_dir: DataDir,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    credentials: Credentials,
}

/// One row of the output: what was checked, what was found, and what to do if that is a problem.
#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    found: String,
    remedy: Option<String>,
}

/// How a check turned out.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// A broker runs, but less well than it could.
    Warning,
    /// A broker would not start, or would take no sends.
    Failed,
}

impl Check {
    fn new(name: &str, found: impl ToString) -> Check {
        Check { name: name.into(), status: Status::Ok, found: found.to_string(), remedy: None }
    }

    fn failed(name: &str, found: impl ToString, remedy: &'static str) -> Check {
        Check { status: Status::Failed, remedy: Some(remedy.into()), ..Check::new(name, found) }
    }

    fn warn_if(self, holds: bool, remedy: &'static str) -> Check {
        if holds { Check { status: Status::Warning, remedy: Some(remedy.into()), ..self } } else { self }
    }

    fn fail_if(self, holds: bool, remedy: &'static str) -> Check {
        if holds { Check::failed(&self.name, self.found, remedy) } else { self }
    }
}

impl Doctor {
    pub async fn run(self) -> Result<()> {
        let options = Arc::new(self.data_dir.options()?);
        let spinner = progress::spinner("Checking");
        let mut checks = Vec::from(io_uring_and_memlock(options.io));
        checks.push(open_files());
        checks.extend(disk_in_time(options.clone())?);
        checks.extend(peer_checks::check(&options).await.into_iter().map(peer_check));
        checks.extend(cluster(&options, &self.credentials).await);
        if let Some(url) = &options.tier_url {
            checks.push(tier(url).await);
        }
        checks.extend(running_tier(&options, &self.credentials).await);
        drop(spinner);
        let failed = checks.iter().filter(|check| check.status == Status::Failed).count() as u64;
        print::ignore_closed(if self.json {
            print::json(&json!({ "ok": failed == 0, "checks": checks }))
        } else {
            print_checks(&checks)
        })?;
        ensure!(failed == 0, "{} failed, so a broker cannot work here yet", print::count(failed, "check"));
        Ok(())
    }
}

fn print_checks(checks: &[Check]) -> Result<()> {
    let rows = checks.iter().map(|check| {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Failed => "FAILED",
        };
        row![check.name, status, check.found]
    });
    print::table(["CHECK", "STATUS", "FOUND"], rows)?;
    for Check { name, remedy, .. } in checks {
        if let Some(remedy) = remedy {
            print::line(format!("\n{name}: {remedy}."))?;
        }
    }
    Ok(())
}

/// Without io_uring a broker uses threads, so that is a failure only if `--io` insists.
fn io_uring_and_memlock(wanted: Io) -> [Check; 2] {
    let limit = host::raise_memlock_limit();
    let mut memlock = Check::new(
        "memlock",
        if limit == u64::MAX { "no limit".into() } else { ByteSize(limit).to_string() },
    );
    if wanted == Io::Threads {
        return [Check::new("io_uring", "not used, as --io asks"), memlock];
    }
    let Err(cause) = io_path::check_uring() else { return [Check::new("io_uring", "available"), memlock] };
    let mut io_uring = match wanted {
        Io::Uring => Check::failed("io_uring", &cause, cause.remedy()),
        _ => Check::new("io_uring", format!("{cause}; threads take its place")).warn_if(true, cause.remedy()),
    };
    if let NoUring::Memlock(_) = cause {
        memlock.status = io_uring.status;
        memlock.remedy = io_uring.remedy.replace("see the memlock limit".into());
    }
    [io_uring, memlock]
}

fn peer_check((name, finding): (&'static str, Finding)) -> Check {
    let (status, problem) = match finding {
        Finding::Good(found) => return Check::new(name, found),
        Finding::Warning(problem) => (Status::Warning, problem),
        Finding::Failure(problem) => (Status::Failed, problem),
    };
    Check { name: name.into(), status, found: problem.found, remedy: Some(problem.remedy) }
}

fn open_files() -> Check {
    let limit = host::raise_descriptor_limit();
    let remedy = "each connection takes one: raise the limit with `ulimit -n 65536`, systemd's LimitNOFILE or Docker's --ulimit nofile";
    Check::new("open_files", limit).warn_if(limit < OPEN_FILES_AMPLE, remedy)
}

/// The problems that the name server of a node with these settings lists, if that node is running here.
async fn cluster(options: &Options, credentials: &Credentials) -> Vec<Check> {
    let (Some(_), Port(Some(listen))) = (&options.peers, options.namesrv_listen) else { return Vec::new() };
    let address = own_address(listen);
    let not_checked = |cause: String| {
        let remedy = "if the node has accounts or TLS, give --access-key with its secret, or --ca-file";
        vec![Check {
            status: Status::Warning,
            ..Check::failed("cluster", format!("not checked: {cause}"), remedy)
        }]
    };
    let security = match credentials.security() {
        Ok(security) => security,
        Err(error) => return not_checked(format!("{error:#}")),
    };
    let problems = match Cluster::new(vec![address.to_string()], security).status().await {
        Ok(status) => status.problems,
        Err(client::Error::Unreachable { cause, .. }) if cause.kind() == ErrorKind::ConnectionRefused => {
            return vec![Check::new("cluster", "not checked, because this node is not running")];
        }
        Err(error) => return not_checked(error.to_string()),
    };
    if problems.is_empty() {
        return vec![Check::new("cluster", "no node reports a problem")];
    }
    problems
        .into_iter()
        .map(|problem| warning(format!("{}: {}", problem.subject(), problem.found), problem))
        .collect()
}

fn warning(found: String, problem: Problem) -> Check {
    Check { found, name: problem.kind, status: Status::Warning, remedy: Some(problem.remedy) }
}

/// Where a port of this machine is reached.
fn own_address(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}

/// A broker starts while its store is down, but not with a tier that it cannot even name.
async fn tier(url: &TierUrl) -> Check {
    let store = match Bucket::open(url) {
        Ok(store) => store,
        Err(error) => {
            return Check::failed("tier", format!("{error:#}"), "correct --tier-url, or the AWS_* variables");
        }
    };
    let began = Instant::now();
    match store.probe().await {
        Ok(()) => Check::new(
            "tier",
            format!("{url} took a write, a read, a listing and a deletion in {:.0?}", began.elapsed()),
        ),
        Err(error) => Check::new("tier", error).warn_if(
            true,
            "nothing can be uploaded, so the disk will fill: check the store, and the AWS_* variables",
        ),
    }
}

/// What a standalone broker with these settings says of its tier, if it is running here and will tell.
async fn running_tier(options: &Options, credentials: &Credentials) -> Vec<Check> {
    let (None, Some(_), Ok(security)) = (&options.peers, &options.tier_url, credentials.security()) else {
        return Vec::new();
    };
    let (client, address) = (Cluster::new(Vec::new(), security), own_address(options.listen).to_string());
    let report = client
        .ask(&address, request::BROKER_REPORT, no_fields)
        .await
        .and_then(|it| it.json::<BrokerReport>());
    let problems = report.map(|report| report.tier_problems).unwrap_or_default();
    problems.into_iter().map(|problem| warning(problem.found.clone(), problem)).collect()
}

/// Checks the disk on a thread of its own, which is left behind if the disk does not answer.
fn disk_in_time(options: Arc<Options>) -> Result<Vec<Check>> {
    let (sender, checks) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || sender.send(disk(&options)).is_ok())?;
    checks.recv_timeout(DISK_CHECKS_MAX).unwrap_or_else(|_| {
        let found = format!("the disk has not answered within {} s", DISK_CHECKS_MAX.as_secs());
        let remedy = "see `dmesg` and the state of the volume, or give --data-dir another disk";
        Ok(vec![Check::failed("disk_stalled", found, remedy)])
    })
}

/// A directory that does not exist yet is judged by the one in which it would be made.
fn disk(options: &Options) -> Result<Vec<Check>> {
    let path = std::path::absolute(&options.data_dir)?;
    let existing = path.ancestors().find(|it| it.exists()).unwrap_or(Path::new("/"));
    let volume = Volume::of(existing)?;
    let space = free_space(options, &volume);
    let scratch = match Scratch::create(existing) {
        Ok(scratch) => scratch,
        Err(error) => {
            let existing = existing.display();
            let found = format!("cannot write in {existing}: {error}; direct IO and syncs were not tried");
            let remedy = "give the broker's user a directory that it can write, with --data-dir, and run this as that user";
            return Ok(vec![Check::failed("data_dir", found, remedy), space]);
        }
    };
    let found =
        format!("{} {}", path.display(), if existing == path { "is writable" } else { "can be created" });
    let in_memory = "it is in memory, so a reboot loses every message: use a disk";
    let in_overlay = "it is in a container's own layer, and goes with it: mount a volume there";
    let directory = Check::new("data_dir", found)
        .warn_if(volume.medium == Medium::Memory, in_memory)
        .warn_if(volume.medium == Medium::Overlay, in_overlay);
    let direct = Check::new("direct_io", if scratch.is_direct { "supported" } else { "refused" }).warn_if(
        !scratch.is_direct,
        "writes will go through the page cache, as safe but slower: use ext4 or XFS, on sectors of at most 4 KiB",
    );
    Ok(vec![directory, direct, sync_latency(&scratch), space])
}

fn sync_latency(scratch: &Scratch) -> Check {
    let times = match scratch.time_syncs() {
        Ok(times) => times,
        Err(error) => {
            let remedy = "a write or a sync failed: free some space, or see `dmesg` for a fault of the disk";
            return Check::failed("sync_latency", error, remedy);
        }
    };
    let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
    let found = format!("median {median:.2?}, worst {worst:.2?}, of {} synced writes of 4 KiB", times.len());
    Check::new("sync_latency", found)
        .warn_if(worst > SYNC_STALL, "the disk stalls, and clients give up after 3 s: move other work off it")
        .warn_if(
            median > SYNC_SLOW,
            "every send waits for a sync: use an SSD or a faster volume, or keep more sends in flight",
        )
}

fn free_space(options: &Options, volume: &Volume) -> Check {
    let Some(free) = volume.free_bytes else {
        return Check::new("free_space", "the file system reports no size");
    };
    let disk = ReadOnlyDisk::open(&options.data_dir).ok();
    let (segment, segments) = match disk.as_ref().and_then(|disk| Directory::open(disk).ok().flatten()) {
        Some(log) => (log.geometry.segment_bytes as u64, log.listing.segments.len() as u64),
        None => (options.segment_size.unwrap_or(SEGMENT_BYTES_DEFAULT) as u64, 0),
    };
    // A log takes two segments to begin with, and a further one only while half a segment stays free.
    let needed = segment * (2u64.saturating_sub(segments)).max(1) + segment / 2;
    let kept_max = options.retention_size.into_iter().chain(options.local_retention_size).min();
    let is_outgrown =
        kept_max.is_some_and(|kept| kept.saturating_add(5 * segment) > free + segments * segment);
    Check::new("free_space", format!("{} free, and the log needs {} to grow", ByteSize(free), ByteSize(needed)))
        .warn_if(is_outgrown, "the disk would fill before --retention-size and five more segments are reached: lower it")
        .fail_if(free < needed, "sends get code 14 when the segments are full: free some space, or lower --retention-size or --retention")
}
