//! Decides who may read messages in the console. The rule is that they could also pull them as a client.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use hmac::Mac;

use crate::model::{ErrorKind, Key, RequestError};
use crate::security::{Accounts, Login, Principal, Source};
use crate::server::config::security::outward_broker_port;
use crate::server::config::token::basic_credentials;
use crate::server::node::Node;

/// Where a connection to the HTTP port comes from.
#[derive(Clone)]
pub struct Visitor {
    pub source: Source,
    pub is_tls: bool,
}

/// Why a request is not served.
pub enum Refusal {
    NeedsToken,
    NeedsAccount(RequestError),
    /// No credentials would help.
    Denied(RequestError),
}

/// The account that has signed in. Its login counts towards the account's quota on connections while it is kept.
pub struct SignedIn {
    pub account: Arc<Principal>,
    _login: Login,
}

pub fn check_token(node: &Node, headers: &HeaderMap) -> Result<(), Refusal> {
    match &node.security.token {
        Some(token) if !token.load().is_in(headers) => Err(Refusal::NeedsToken),
        _ => Ok(()),
    }
}

/// A browser sends one set of credentials at a time, so on a broker with accounts an account takes the place of the token.
pub fn admit_to_messages(
    node: &Node,
    visitor: &Visitor,
    headers: &HeaderMap,
) -> Result<Option<SignedIn>, Refusal> {
    let guards = Guards {
        has_accounts: node.security.accounts.is_some(),
        has_token: node.security.token.is_some(),
        has_outward_broker_port: outward_broker_port(&node.config.options).is_some(),
    };
    if !guards.has_accounts {
        check_token(node, headers)?;
    }
    if let Some(cause) = guards.objection(visitor, names_this_node(headers, &node.routes.local().address)) {
        return Err(Refusal::Denied(ErrorKind::Denied.because(cause)));
    }
    let signed_in =
        node.security.accounts.as_ref().map(|directory| sign_in(&directory.load(), visitor, headers));
    signed_in.transpose().map_err(Refusal::NeedsAccount)
}

/// What keeps strangers from this node.
struct Guards {
    has_accounts: bool,
    has_token: bool,
    has_outward_broker_port: bool,
}

impl Guards {
    /// Why this visitor may not read messages, whatever its credentials.
    fn objection(&self, visitor: &Visitor, names_this_node: bool) -> Option<&'static str> {
        let is_local = visitor.source.address.is_loopback();
        if self.has_accounts {
            // A client only signs with its secret, but a browser sends the secret itself.
            let cause = "reading messages needs an account's secret, which is taken only over HTTPS or from the broker's own machine. Use kerolox message instead";
            (!is_local && !visitor.is_tls).then_some(cause)
        } else if !is_local && !self.has_outward_broker_port {
            Some("this broker serves clients only on its own machine, so it shows messages only there")
        } else if !self.has_token && !names_this_node {
            Some(
                "without --http-token-file, messages are shown only under this node's IP address, its advertised name, or localhost",
            )
        } else {
            None
        }
    }
}

fn sign_in(accounts: &Accounts, visitor: &Visitor, headers: &HeaderMap) -> Result<SignedIn, RequestError> {
    let Some((access_key, secret)) = basic_credentials(headers) else {
        return Err(ErrorKind::Denied
            .because("to read messages, sign in with an account's access key and its secret"));
    };
    // Two keys are the same if they make the same signature, and signatures are compared in constant time.
    let signature = Key::new(&secret).0.finalize().into_bytes();
    let mut login = Login::new(visitor.source.clone());
    let account =
        login.identify(accounts, Some(&access_key), |key| key.0.clone().verify(&signature).is_ok())?.clone();
    login.take_seat()?;
    Ok(SignedIn { account, _login: login })
}

/// Any web site can point a name of its own at this machine, and so read the console through its visitor's browser. Such a
/// request has that name in its `Host` header.
fn names_this_node(headers: &HeaderMap, advertised: &str) -> bool {
    let host_of = |text: &str| {
        Some(text.parse::<Authority>().ok()?.host().trim_matches(['[', ']']).to_ascii_lowercase())
    };
    let asked = headers.get(header::HOST).and_then(|host| host_of(host.to_str().ok()?));
    asked.is_some_and(|host| {
        host == "localhost" || host.parse::<IpAddr>().is_ok() || host_of(advertised) == Some(host)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visitor_from_elsewhere_needs_a_way_to_the_client_port_and_never_sends_a_secret_in_the_clear() {
        let is_admitted = |has_accounts, has_outward_broker_port, is_tls| {
            let visitor = Visitor { source: Source::new([10, 0, 0, 7].into(), None), is_tls };
            Guards { has_accounts, has_token: true, has_outward_broker_port }
                .objection(&visitor, true)
                .is_none()
        };
        assert!(is_admitted(false, true, false) && !is_admitted(false, false, true));
        assert!(is_admitted(true, true, true) && !is_admitted(true, true, false));
    }
}
