//! How the commands that need no broker find its directory: just as `serve` does.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, CommandFactory};

use crate::server::config::options::Options;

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
    /// The options that `serve` would have.
    pub fn options(&self) -> anyhow::Result<Options> {
        let flags = [("--data-dir=", &self.data_dir), ("--config=", &self.config)].into_iter();
        let words = flags.filter_map(|(flag, path)| {
            Some(OsString::from_iter([flag.as_ref(), path.as_ref()?.as_os_str()]))
        });
        Options::resolve(&Options::command().no_binary_name(true).try_get_matches_from(words)?)
    }
}
