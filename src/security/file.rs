//! Reads the accounts from TOML.
//!
//! ```toml
//! [accounts.ACCESS_KEY]
//! secret = "..."
//! topics = { send = ["orders"], consume = ["stock-*"], admin = [] }
//! groups = { consume = ["shop"], admin = [] }
//! cluster = ["monitor", "admin", "register"]
//! ```
//!
//! Errors are logged, so they name lines and keys but never quote a value. The TOML parser's own errors would.

use std::collections::HashMap;
use std::sync::Arc;

use toml::{Table, Value};

use super::patterns::Patterns;
use super::{Account, Accounts, ClusterRight, Right};
use crate::model::{Key, excerpt, names};

const ACCESS_KEY_BYTES_MAX: usize = 128;
const SECRET_BYTES_MIN: usize = 8;

/// Why the accounts file is not valid. It never holds a secret, so it is safe to log.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

impl Accounts {
    /// `cluster` is the cluster's name, from which the reply topic's name follows.
    pub fn parse(text: &str, cluster: &str) -> Result<Accounts, FileError> {
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            FileError(format!("line {line} is not valid TOML, or repeats a key"))
        })?;
        check_keys(&table, "the file", &["accounts", "public-routes"]).map_err(FileError)?;
        let has_public_routes = match table.remove("public-routes") {
            None => false,
            Some(Value::Boolean(is_on)) => is_on,
            Some(_) => return Err(FileError("public-routes takes true or false".into())),
        };
        let Some(Value::Table(accounts)) = table.remove("accounts") else {
            return Err(FileError("it has no account: begin each with a line [accounts.ACCESS_KEY]".into()));
        };
        let mut by_access_key = HashMap::new();
        for (name, value) in &accounts {
            let account = account(name, value)
                .map_err(|cause| FileError(format!("in account {}, {cause}", excerpt(name))))?;
            by_access_key.insert(account.name.clone(), Arc::new(account));
        }
        let (reply_topic, decoy) = (names::reply_topic(cluster), Key::new(""));
        Ok(Accounts { by_access_key, has_public_routes, reply_topic, decoy })
    }
}

fn account(name: &str, value: &Value) -> Result<Account, String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.@".contains(&byte));
    if !is_plain || !(1..=ACCESS_KEY_BYTES_MAX).contains(&name.len()) {
        return Err(format!(
            "the access key takes 1 to {ACCESS_KEY_BYTES_MAX} letters, digits, _, -, . and @"
        ));
    }
    let table = value.as_table().ok_or("a table is expected")?;
    check_keys(table, "the account", &["secret", "topics", "groups", "cluster"])?;
    let secret = table.get("secret").and_then(Value::as_str).filter(|it| it.len() >= SECRET_BYTES_MIN);
    let secret =
        secret.ok_or_else(|| format!("secret must be a string of {SECRET_BYTES_MIN} bytes or more"))?;
    let cluster_right = |name: &str| {
        let all = [ClusterRight::Monitor, ClusterRight::Admin, ClusterRight::Register];
        all.into_iter().find(|right| right.name() == name).ok_or("cluster takes monitor, admin and register")
    };
    let cluster = strings(table.get("cluster"), "cluster")?.into_iter().map(cluster_right);
    Ok(Account {
        topics: rights(table, "topics", &[Right::Send, Right::Consume, Right::Admin])?,
        groups: rights(table, "groups", &[Right::Consume, Right::Admin])?,
        cluster: cluster.collect::<Result<_, _>>()?,
        ..Account::new(name, secret)
    })
}

/// Reads an account's `topics` or `groups` table, as `kind` says. The result is indexed by [`Right`].
fn rights(account: &Table, kind: &str, possible: &[Right]) -> Result<[Patterns; 3], String> {
    let mut rights = <[Patterns; 3]>::default();
    let Some(value) = account.get(kind) else { return Ok(rights) };
    let table =
        value.as_table().ok_or_else(|| format!("{kind} takes a table, as in {kind}.consume = [...]"))?;
    check_keys(table, kind, &possible.iter().map(|right| right.name()).collect::<Vec<_>>())?;
    for &right in possible {
        let key = format!("{kind}.{}", right.name());
        let patterns = strings(table.get(right.name()), &key)?;
        if let Some(index) = patterns.iter().position(|pattern| !Patterns::is_legal(pattern)) {
            return Err(format!(
                "item {} of {key} is no name: use letters, digits, %, |, _ and -, and * only at the end",
                index + 1
            ));
        }
        rights[right as usize] = Patterns::new(patterns);
    }
    Ok(rights)
}

fn strings<'a>(value: Option<&'a Value>, key: &str) -> Result<Vec<&'a str>, String> {
    let Some(value) = value else { return Ok(Vec::new()) };
    let items = value.as_array().and_then(|items| items.iter().map(Value::as_str).collect());
    items.ok_or_else(|| format!("{key} takes a list of strings"))
}

fn check_keys(table: &Table, what: &str, known: &[&str]) -> Result<(), String> {
    match table.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(format!("{what} has the unknown key {}: use {}", excerpt(key), known.join(", "))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fault_is_named_and_no_value_is_quoted() {
        let cases = [
            ("", "no account"),
            ("[accounts.a]\nsecret = \"hunter222", "line 2 "),
            ("[accounts.a]\nsecret = hunter222", "line 2 "),
            ("[accounts.a]\nsecret = 'hunter222'\nsecret = 'hunter222'", "line 3 "),
            ("[accounts.a]\nsecret = 'hunter2'", "8 bytes or more"),
            ("[accounts.a]\nsecret = ['hunter222']", "8 bytes or more"),
            ("[accounts.a]\npassword = 'hunter222'", "unknown key \"password\""),
            ("[accounts]\na = 'hunter222'", "a table is expected"),
            ("[accounts.'kerolox:peer']\nsecret = 'hunter222'", "the access key takes"),
            ("public-routes = 'hunter222'\n[accounts]", "true or false"),
            ("[accounts.a]\nsecret = 'hunter222'\ntopics = ['hunter222']", "topics takes a table"),
            ("[accounts.a]\nsecret = 'hunter222'\ntopics.send = 'hunter222'", "a list of strings"),
            ("[accounts.a]\nsecret = 'hunter222'\ntopics.send = ['a', '*hunter2']", "item 2 of topics.send"),
            ("[accounts.a]\nsecret = 'hunter222'\ngroups.send = ['g']", "unknown key \"send\""),
            ("[accounts.a]\nsecret = 'hunter222'\ncluster = ['hunter222']", "cluster takes"),
        ];
        for (text, cause) in cases {
            let error = Accounts::parse(text, "c").unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{text}: {error}");
        }
        let accounts = Accounts::parse("[accounts.a]\nsecret = 'hunter222'", "c").unwrap();
        assert!(!format!("{accounts:?}").contains("hunter2"));
    }
}
