//! `kerolox log restore`: makes a data directory from the last backup in a tier.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::json;

use crate::cli::data_dir::DataDir;
use crate::cli::help::examples;
use crate::cli::print;
use crate::runtime::io_path::IoPath;
use crate::runtime::os_disk::OsDisk;
use crate::tier::{self, Bucket, Candidate, TierUrl};

/// How often a restore begins again, because a running broker has replaced the backup.
const ATTEMPTS_MAX: usize = 10;

/// The arguments of `kerolox log restore`.
#[derive(Args)]
#[command(after_help = examples(&[
    ("See how recent the backup is", "kerolox log restore --from s3://messages/broker-a --dry-run"),
    ("Restore it", "kerolox log restore --from s3://messages/broker-a --data-dir /var/lib/kerolox"),
]))]
pub struct Restore {
    /// The --tier-url that the broker had
    #[arg(long, value_name = "URL", value_parser = TierUrl::parse)]
    from: TierUrl,
    /// Which backup to take, if the tier has those of several logs
    #[arg(long, value_name = "NAME")]
    backup: Option<String>,
    #[command(flatten)]
    data_dir: DataDir,
    /// Say what would be restored, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let (path, store) = (self.data_dir.options()?.data_dir, Bucket::open(&self.from)?);
        let Candidate { name, header } = if self.dry_run {
            self.choose(tier::find_backups(&store).await?)?
        } else {
            self.restore(&store, &path).await?
        };
        let newest_ms = Some(header.newest_store_ms).filter(|&ms| ms > 0);
        if self.json {
            return print::json(&json!({
                "backup": name, "broker": header.broker, "written_ms": header.written_ms, "newest_store_ms": newest_ms,
                "position": header.extent.end, "dry_run": self.dry_run,
            }));
        }
        let (broker, written) = (&header.broker, print::time(Some(header.written_ms)));
        let reach = newest_ms.map_or("It has no messages".into(), |ms| {
            format!("It has the messages up to {}", print::time(Some(ms)))
        });
        print::line(format!("The last backup of {broker} was written at {written}. {reach}."))?;
        if self.dry_run {
            return Ok(());
        }
        let (path, url) = (path.display(), &self.from);
        print::line(format!(
            "Restored into {path}. Start it with --broker-name {broker} and --tier-url {url}."
        ))
    }

    async fn restore(&self, store: &Bucket, path: &Path) -> Result<Candidate> {
        for _ in 0..ATTEMPTS_MAX {
            let backup = self.choose(tier::find_backups(store).await?)?;
            let is_new = !path.exists();
            let disk = Arc::new(OsDisk::open(path, IoPath::Threads)?);
            if is_new {
                // The state may hold the secrets of accounts.
                std::fs::set_permissions(path, PermissionsExt::from_mode(0o750))?;
            }
            let restored = tier::restore(store, &backup.name, disk).await;
            if restored.with_context(|| format!("cannot restore into {}", path.display()))? {
                return Ok(backup);
            }
        }
        bail!("the running broker replaces its backup faster than it can be read from here")
    }

    fn choose(&self, mut found: Vec<Candidate>) -> Result<Candidate> {
        let list = found.iter().map(|Candidate { name, header }| {
            let copy = if header.extent.restored_epoch > 0 { " (itself restored)" } else { "" };
            format!(
                "\n  {name}  {}{copy}, written at {}",
                header.broker,
                print::time(Some(header.written_ms))
            )
        });
        let (list, url) = (String::from_iter(list), &self.from);
        // A running broker replaces its backup every few seconds, so the log's id or the writer is enough to name it.
        found.retain(|it| self.backup.as_ref().is_none_or(|wanted| it.name.contains(wanted)));
        match found.len() {
            1 => Ok(found.remove(0)),
            _ if list.is_empty() => bail!("{url} holds no backup: give the --tier-url that the broker had"),
            _ => bail!(
                "{url} holds these backups; give --backup the name of one, or a part that only it has:{list}"
            ),
        }
    }
}
