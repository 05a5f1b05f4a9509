//! Finds the data directory for the commands that need no broker, by the same rules as `serve`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, CommandFactory};

use crate::server::config::options::Options;

/// The flags that lead to a data directory.
#[derive(Args)]
pub struct DataDir {
    /// The broker's data directory [default: as for `serve`, with its variables and config file]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The broker's config file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl DataDir {
    /// Returns the options that `serve` would have.
    pub fn options(&self) -> anyhow::Result<Options> {
        let mut words = Vec::new();
        for (flag, path) in [("--data-dir=", &self.data_dir), ("--config=", &self.config)] {
            if let Some(path) = path {
                words.push(OsString::from_iter([flag.as_ref(), path.as_os_str()]));
            }
        }
        Options::resolve(&Options::command().no_binary_name(true).try_get_matches_from(words)?)
    }
}
