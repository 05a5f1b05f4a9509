//! The flags of `kerolox account create` and `kerolox account update`. They use the words of the accounts file.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{ArgGroup, Args};

use crate::cli::Common;
use crate::model::account::{ClusterRight, Quota, ResourceKind, Right, Rule, SECRET_BYTES_MIN, Secret};
use crate::model::account_edit::{AccountEdit, EditMode};
use crate::server::config::reload::read_secret;

const NONE: &str = "none";
const RULE: &str = "KIND.RIGHT=NAME,...";

/// The arguments of `account create` and `account update`.
#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub struct Settings {
    /// Its access key
    name: String,
    /// A file that holds its secret
    #[arg(long, group = "change", value_name = "FILE")]
    new_secret_file: Option<PathBuf>,
    /// Grant a right, as in topics.send=orders,stock-* or groups.consume=billing. It can be repeated
    #[arg(long, group = "change", value_name = RULE, value_parser = rules)]
    allow: Vec<List<Rule>>,
    /// Deny a right, although a rule with a less exact name grants it
    #[arg(long, group = "change", value_name = RULE, value_parser = rules)]
    deny: Vec<List<Rule>>,
    /// Take back what --allow or --deny has said
    #[arg(long, group = "change", value_name = RULE, value_parser = rules)]
    revoke: Vec<List<Rule>>,
    /// Its rights on the cluster: monitor, admin, register, accounts
    #[arg(long, group = "change", value_name = "RIGHT,...|none", value_parser = cluster_rights)]
    cluster_rights: Option<List<ClusterRight>>,
    /// The addresses and networks from which it may connect; none lifts the limit
    #[arg(long, group = "change", value_name = "NETWORK,...|none", value_parser = words)]
    sources: Option<List<String>>,
    /// It must show a client certificate with one of these names. An account with no secret is proved by that alone
    #[arg(long, group = "change", value_name = "NAME,...|none", value_parser = words)]
    certificates: Option<List<String>>,
    /// Limit it on each broker: bytes-in, messages-in, bytes-out and messages-out in a second; connections, topics, pending
    #[arg(long, group = "change", value_name = "NAME=LIMIT|none", value_parser = quota)]
    quota: Vec<(Quota, Option<u64>)>,
    /// Refuse all its requests
    #[arg(long, group = "change", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disabled: Option<bool>,
    /// Give it every right, whatever its rules say
    #[arg(long = "super", group = "change", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    is_super: Option<bool>,
    #[command(flatten)]
    pub common: Common,
}

/// The items of one flag's value.
#[derive(Clone)]
struct List<T>(Vec<T>);

impl Settings {
    pub fn edit(&self, mode: EditMode) -> Result<AccountEdit> {
        let secret = self
            .new_secret_file
            .as_ref()
            .map(|path| read_secret(path, "--new-secret-file", SECRET_BYTES_MIN));
        let secret = secret.transpose()?.map(Secret::new);
        ensure!(
            mode != EditMode::Create || secret.is_some() || self.certificates.is_some(),
            "a new account needs --new-secret-file or --certificates"
        );
        let all = |lists: &[List<Rule>]| Vec::from_iter(lists.iter().flat_map(|list| list.0.clone()));
        let denials = all(&self.deny).into_iter().map(|rule| Rule { is_denial: true, ..rule });
        let rules: Vec<_> = all(&self.allow).into_iter().chain(denials).collect();
        Ok(AccountEdit {
            secret,
            is_disabled: self.disabled,
            is_super: self.is_super,
            cluster: self.cluster_rights.clone().map(|list| list.0),
            sources: self.sources.clone().map(|list| list.0),
            certificates: self.certificates.clone().map(|list| list.0),
            quotas: self.quota.iter().copied().collect(),
            revoked: all(&self.revoke),
            rules,
            ..AccountEdit::new(&self.name, mode)
        })
    }
}

fn words(text: &str) -> Result<List<String>, String> {
    let words =
        text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect::<Vec<_>>();
    if words.is_empty() {
        return Err(format!("expected a list with commas, or {NONE}"));
    }
    Ok(List(if words == [NONE] { Vec::new() } else { words }))
}

fn rules(text: &str) -> Result<List<Rule>, String> {
    let expected = "expected a kind, a right and names, as in topics.send=orders,stock-*";
    let (key, patterns) = text.split_once('=').ok_or(expected)?;
    let (kind, right) = match key.trim().split_once('.').ok_or(expected)? {
        ("topics", right) => (ResourceKind::Topic, right),
        ("groups", right) => (ResourceKind::Group, right),
        _ => return Err("the kind is topics or groups".into()),
    };
    let known = || {
        format!(
            "the rights on a {} are {}",
            kind.name(),
            Vec::from_iter(Right::on(kind).map(Right::name)).join(", ")
        )
    };
    let right = Right::on(kind).find(|it| it.name() == right).ok_or_else(known)?;
    Ok(List(patterns.split(',').map(|pattern| Rule::new(kind, pattern.trim(), &[right], false)).collect()))
}

fn cluster_rights(text: &str) -> Result<List<ClusterRight>, String> {
    let rights = words(text)?.0.iter().map(|word| ClusterRight::named(word)).collect::<Option<_>>();
    rights.map(List).ok_or_else(|| "expected monitor, admin, register or accounts".into())
}

fn quota(text: &str) -> Result<(Quota, Option<u64>), String> {
    let (name, limit) = text.split_once('=').ok_or("expected a name and a limit, as in bytes-in=10MiB")?;
    let quota = Quota::named(name.trim())
        .ok_or_else(|| format!("the quotas are {}", Quota::ALL.map(Quota::name).join(", ")))?;
    let limit = match limit.trim() {
        NONE => None,
        size if quota.is_in_bytes() => {
            Some(size.parse::<ByteSize>().map_err(|_| "expected a size such as 10MiB")?.0)
        }
        number => Some(number.parse().map_err(|_| "expected a whole number")?),
    };
    Ok((quota, limit))
}
