//! Changes to the broker as a whole: its accounts, its live settings, its tier, and the phase of a migration.

use std::sync::Arc;

use super::groups::GroupCoordinator;
use super::origins::DISCOVERY;
use super::writer::Context;
use crate::log::TopicId;
use crate::model::account_edit::AccountEdit;
use crate::model::broker::{BrokerEdit, HandedGroup, MigrationPhase, MigrationStep, OldNode};
use crate::model::{ErrorKind, KnownReader, Name, Result, excerpt};
use crate::security::{Account, Home, RULES_MAX};
use crate::state::change::{AccountChange, CatalogChange};
use crate::state::reader;

/// The most that all accounts in one log can take as records. They must fit in a registration with a name server.
const ACCOUNTS_BYTES_MAX: usize = 2 << 20;
const OLD_NODES_BYTES_MAX: usize = 16 << 10;

pub fn edit_account(edit: AccountEdit, cx: &mut Context) -> Result<()> {
    let Some(directory) = &cx.shared.settings.accounts else {
        let remark =
            "access control is off, so an account would guard nothing: start the broker with --acl-file";
        return Err(ErrorKind::Unsupported.because(remark));
    };
    let (name, quoted) = (Name::from(&*edit.name), excerpt(&edit.name));
    let old = cx.catalog().tenants().accounts.get(&name).cloned();
    let is_in_file = directory.load().get(&name).is_some_and(|account| account.home == Home::File);
    let in_file = || {
        ErrorKind::Denied
            .because(format!("account {quoted} is in the accounts file, which no request changes"))
    };
    let too_many_rules = || ErrorKind::OverLimit.because(format!("an account has at most {RULES_MAX} rules"));
    if edit.rule_count() > 2 * RULES_MAX {
        return Err(too_many_rules());
    } else if is_in_file && old.is_none() {
        return Err(in_file());
    }
    let account = edit.apply(old.as_deref())?;
    if let Some(account) = &account {
        // One in the log that the file has come to hide can only be deleted.
        if is_in_file {
            return Err(in_file());
        } else if account.rules.len() > RULES_MAX {
            return Err(too_many_rules());
        }
        Account::check(account)
            .map_err(|cause| ErrorKind::Invalid.because(format!("in account {quoted}, {cause}")))?;
    }
    if account.as_ref() == old.as_deref() {
        return Ok(());
    }
    let change = AccountChange { name, account: account.map(Arc::new) };
    if old.is_none() {
        cx.check_memory()?;
    }
    if cx.catalog().tenants().stored_bytes_after(&change) > ACCOUNTS_BYTES_MAX {
        let remark = format!("the accounts in the log are limited to {} MiB", ACCOUNTS_BYTES_MAX >> 20);
        return Err(ErrorKind::OverLimit.because(remark));
    }
    stage(CatalogChange::Account(change), cx)
}

pub fn edit_settings(edit: BrokerEdit, cx: &mut Context) -> Result<()> {
    let old = cx.catalog().settings();
    let settings = edit.apply(old);
    if settings == old { Ok(()) } else { stage(CatalogChange::BrokerSettings(settings), cx) }
}

/// Logs what the offloader has proposed. A log that is started without its tier gives that up, unless it needs it.
pub fn log_tier(cx: &mut Context) {
    let log = &cx.shared.log;
    let extent = cx.catalog().tier();
    if log.tier.settings().is_none() && extent.exists() && !extent.reaches_below(cx.catalog().log_start()) {
        // If this fails, it is tried again in a second.
        let _ = stage(CatalogChange::Tier(None), cx);
    } else if let Some(change) = log.tier.proposal.pop()
        && stage(CatalogChange::Tier(Some(change)), cx).is_err()
    {
        // It fails only if a later change has taken the place.
        let _ = log.tier.proposal.push(change);
    }
}

/// A migration can move between its phases freely, until the broker serves clients.
pub fn migrate(step: MigrationStep, groups: &mut GroupCoordinator, cx: &mut Context) -> Result<()> {
    let present = cx.catalog().migration().map(|migration| (migration.phase, migration.run));
    let node_bytes = |node: &OldNode| {
        node.settings
            .iter()
            .fold(1 + node.address.len(), |sum, (key, value)| sum + 1 + key.len() + value.len())
    };
    let fault = if cx.catalog().migration_phase() == Some(MigrationPhase::Serving)
        && step.to.phase != MigrationPhase::Serving
    {
        Some("this broker has taken over already, and cannot go back")
    } else if present.is_none() && !cx.shared.settings.awaits_cut_over {
        Some("this broker serves clients of its own: start it with --await-cut-over")
    } else if present != step.from && present != Some((step.to.phase, step.to.run)) {
        Some("another `kerolox migrate` has taken a step on this broker meanwhile")
    } else if step.to.old_nodes.iter().map(node_bytes).sum::<usize>() > OLD_NODES_BYTES_MAX {
        Some("the list of RocketMQ's nodes is too long")
    } else {
        None
    };
    if let Some(fault) = fault {
        return Err(ErrorKind::Invalid.because(fault));
    }
    if cx.catalog().migration() != Some(&step.to) {
        stage(CatalogChange::Migration(step.to), cx)?;
    }
    for group in step.groups {
        inherit(&group, groups, cx);
        if !group.is_broadcast {
            groups.expect_members(&group.name, group.members, cx);
        }
    }
    // A name server before RocketMQ 5 gives the route to whichever broker has registered last.
    cx.shared.announcer.announce();
    Ok(())
}

/// Makes RocketMQ's readers known here, so that none skips a queue for which it has no offset. A group is owed all of it,
/// and a broadcast member what has come lately.
fn inherit(group: &HandedGroup, groups: &mut GroupCoordinator, cx: &mut Context) {
    let known = |reader: &str, age_ms| KnownReader { reader: reader.to_owned(), filters: Vec::new(), age_ms };
    let readers = if group.is_broadcast {
        let age_ms = Some(DISCOVERY.as_millis() as i64);
        group.members.iter().map(|id| known(&reader::of_member(&group.name, id), age_ms)).collect()
    } else {
        vec![known(&group.name, None)]
    };
    for topic in &group.topics {
        groups.origins.inherit(&topic.as_str().into(), &readers, cx);
    }
}

/// These changes may use the reserve of a full disk: a shorter retention is how an operator makes room, and an account
/// must be revocable at any time.
fn stage(change: CatalogChange, cx: &mut Context) -> Result<()> {
    cx.appender.check_open_to_free_space()?;
    cx.raise_format_level(change.format_level())?;
    cx.stage(TopicId::NONE, change);
    Ok(())
}
