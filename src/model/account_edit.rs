//! An operator's change to one account in the log. The broker applies it, so that two changes never overwrite each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::account::{AccountRecord, ClusterRight, Quota, Right, Rule, Secret};
use super::{ErrorKind, Result, excerpt};

/// What is `None` or empty here stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountEdit {
    pub name: String,
    pub mode: EditMode,
    /// It travels beside the edit, never in its JSON.
    #[serde(skip)]
    pub secret: Option<Secret>,
    pub is_disabled: Option<bool>,
    pub is_super: Option<bool>,
    pub cluster: Option<Vec<ClusterRight>>,
    pub sources: Option<Vec<String>>,
    pub certificates: Option<Vec<String>>,
    /// `None` lifts that quota.
    pub quotas: BTreeMap<Quota, Option<u64>>,
    /// Removes all the rules that the account had.
    pub clears_rules: bool,
    /// Each takes its rights out of the rules on the same resource, whether those allow or deny.
    pub revoked: Vec<Rule>,
    /// These are added last. Each takes the place of what the account's rules said of the same rights and resource.
    pub rules: Vec<Rule>,
}

/// What an edit expects of its account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EditMode {
    /// It must not exist yet.
    Create,
    /// It must exist.
    #[default]
    Update,
    /// It is made anew, whether or not it exists.
    Replace,
    Delete,
}

impl AccountEdit {
    pub fn new(name: &str, mode: EditMode) -> AccountEdit {
        AccountEdit { name: name.to_owned(), mode, ..AccountEdit::default() }
    }

    /// The edit that makes an account exactly as `record` is.
    pub fn replacing(record: AccountRecord) -> AccountEdit {
        AccountEdit {
            secret: record.secret,
            is_disabled: Some(record.is_disabled),
            is_super: Some(record.is_super),
            cluster: Some(record.cluster),
            sources: Some(record.sources),
            certificates: Some(record.certificates),
            quotas: record.quotas.into_iter().map(|(quota, limit)| (quota, Some(limit))).collect(),
            rules: record.rules,
            ..AccountEdit::new(&record.name, EditMode::Replace)
        }
    }

    /// What becomes of the account. `None` means that it is deleted.
    pub fn apply(self, old: Option<&AccountRecord>) -> Result<Option<AccountRecord>> {
        let name = excerpt(&self.name);
        let mut record = match (self.mode, old) {
            (EditMode::Delete, _) => return Ok(None),
            (EditMode::Create, Some(_)) => {
                return Err(ErrorKind::Invalid.because(format!("account {name} exists already")));
            }
            (EditMode::Update, None) => {
                return Err(ErrorKind::NotFound.because(format!("account {name} does not exist")));
            }
            (EditMode::Update, Some(old)) => old.clone(),
            (EditMode::Create | EditMode::Replace, _) => {
                AccountRecord { name: self.name, ..Default::default() }
            }
        };
        record.secret = self.secret.or(record.secret);
        record.is_disabled = self.is_disabled.unwrap_or(record.is_disabled);
        record.is_super = self.is_super.unwrap_or(record.is_super);
        record.cluster = self.cluster.unwrap_or(record.cluster);
        record.sources = self.sources.unwrap_or(record.sources);
        record.certificates = self.certificates.unwrap_or(record.certificates);
        for (quota, limit) in self.quotas {
            match limit {
                Some(limit) => record.quotas.insert(quota, limit),
                None => record.quotas.remove(&quota),
            };
        }
        if self.clears_rules {
            record.rules.clear();
        }
        for revoked in self.revoked.iter().chain(&self.rules) {
            for rule in record.rules.iter_mut().filter(|rule| rule.is_on_same_resource(revoked)) {
                revoke(rule, revoked);
            }
        }
        record.rules.retain(|rule| !rule.rights.is_empty());
        record.rules.extend(self.rules);
        Ok(Some(record))
    }

    /// How many rules it names.
    pub fn rule_count(&self) -> usize {
        self.revoked.len() + self.rules.len()
    }
}

fn revoke(rule: &mut Rule, revoked: &Rule) {
    if rule.rights.contains(&Right::Admin) {
        rule.rights = Right::ALL.into_iter().filter(|&right| right != Right::Admin).collect();
    }
    rule.rights.retain(|&right| !revoked.covers(right));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::account::ResourceKind::Topic;

    #[test]
    fn revoking_one_right_of_an_admin_leaves_the_others() {
        let rules = vec![
            Rule::new(Topic, "a", &[Right::Admin], false),
            Rule::new(Topic, "b", &[Right::Delete], false),
        ];
        let old = AccountRecord { name: "shop".into(), rules, ..Default::default() };
        let revoked = ["a", "b"].map(|name| Rule::new(Topic, name, &[Right::Delete], false)).into();
        let edit = AccountEdit { revoked, ..AccountEdit::new("shop", EditMode::Update) };
        let [rule] = &edit.apply(Some(&old)).unwrap().unwrap().rules[..] else { panic!("one rule is left") };
        assert!(rule.pattern == "a" && rule.covers(Right::Send) && !rule.covers(Right::Delete));
    }

    #[test]
    fn a_secret_is_stored_but_never_printed() {
        let record = AccountRecord { secret: Some(Secret::new("hunter222")), ..Default::default() };
        assert!(!format!("{record:?} {}", serde_json::to_string(&record).unwrap()).contains("hunter"));
        assert_eq!(
            postcard::from_bytes::<AccountRecord>(&postcard::to_stdvec(&record).unwrap()).unwrap(),
            record
        );
    }
}
