//! The account and the TLS with which a command reaches its servers.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;

use crate::client::Security;
use crate::server::config::reload::{read, read_secret};

/// No flag takes the secret itself, since other users can see a command line.
const SECRET_VARIABLE: &str = "KEROLOX_SECRET";

/// The flags that name an account, its secret and the certificates to trust.
#[derive(Args)]
pub struct Credentials {
    /// The account to sign as. Its secret comes from --secret-file, or else from the variable KEROLOX_SECRET
    #[arg(long, env = "KEROLOX_ACCESS_KEY", value_name = "KEY", help_heading = "Security")]
    access_key: Option<String>,

    /// A file that holds the account's secret
    #[arg(long, env = "KEROLOX_SECRET_FILE", value_name = "FILE", help_heading = "Security")]
    secret_file: Option<PathBuf>,

    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, env = "KEROLOX_CA_FILE", value_name = "FILE", help_heading = "Security")]
    ca_file: Option<PathBuf>,
}

impl Credentials {
    pub fn security(&self) -> Result<Security> {
        let secret = match &self.secret_file {
            Some(path) => Some(read_secret(path, "--secret-file", 1)?),
            None => std::env::var(SECRET_VARIABLE).ok().filter(|secret| !secret.is_empty()),
        };
        let security = match (&self.access_key, secret) {
            (Some(access_key), Some(secret)) => Security::default().account(access_key, &secret),
            (Some(_), None) => {
                bail!("--access-key needs a secret: add --secret-file, or set {SECRET_VARIABLE}")
            }
            (None, Some(_)) => bail!("a secret is given, but no account: add --access-key"),
            (None, None) => Security::default(),
        };
        let Some(path) = &self.ca_file else { return Ok(security) };
        security
            .tls(read(path, "--ca-file")?.as_bytes())
            .with_context(|| format!("in --ca-file {}", path.display()))
    }
}
