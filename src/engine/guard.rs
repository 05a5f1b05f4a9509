//! Access control on the broker's port: what a connection may ask for, and what it may be sent.

use std::sync::Arc;

use super::Settings;
use super::connections::Connection;
use super::session::Session;
use crate::model::RequestError;
use crate::security::{Account, Accounts, Right};
use crate::wire::header::Header;

/// Clients do not sign their answers. One counts only on the connection that was asked, and only a connection whose
/// heartbeat has been admitted is ever asked.
pub fn admit<'a>(
    accounts: &'a Accounts,
    header: &Header,
    body: &[u8],
    connection: &mut Connection,
) -> Result<Option<&'a Arc<Account>>, RequestError> {
    if header.is_response() {
        return Ok(None);
    }
    accounts.admit(header, body).inspect_err(|error| {
        if !std::mem::replace(&mut connection.was_denied, true) {
            let (session, cause) = (connection.session.address, &error.remark);
            tracing::warn!(%session, request = header.code, %cause, "denied a request");
        }
    })
}

/// Whether the account that signed the connection's last heartbeat is still there, with the same secret.
pub fn is_trusted(session: &Session, settings: &Settings) -> bool {
    has_right(session, settings, |_| true)
}

pub fn may_join(member: &Session, group: &str, settings: &Settings) -> bool {
    has_right(member, settings, |account| account.may_join(group))
}

/// Anyone can claim a producer group, and the check of a transaction shows its message.
pub fn may_decide(producer: &Session, topic: &str, settings: &Settings) -> bool {
    has_right(producer, settings, |account| account.may(Right::Send, topic))
}

fn has_right(session: &Session, settings: &Settings, check: impl FnOnce(&Account) -> bool) -> bool {
    let Some(accounts) = &settings.accounts else { return true };
    let (signer, accounts) = (session.account.load_full(), accounts.load());
    signer.and_then(|signer| accounts.current(&signer)).is_some_and(|account| check(account))
}
