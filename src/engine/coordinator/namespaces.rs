//! Keeps two `namespaceV2` namespaces from sharing a topic or a group.
//!
//! A client with that setting leaves names as they are, and only adds its namespace to each request. The routes, the
//! tools and the stored messages know nothing of it, so two namespaces that use one name would see each other's
//! messages. The first namespace to use a topic or a group therefore has it, and any other is refused.

use super::{Context, Coordinator, Request};
use crate::engine::appender::Then;
use crate::engine::connections::Blocked;
use crate::engine::dispatcher::{Declined, Incoming};
use crate::engine::mailbox::ShardMessage;
use crate::engine::session::{Permit, Pool};
use crate::log::TopicId;
use crate::model::{ErrorKind, Name, RequestError, excerpt, names};
use crate::state::change::{CatalogChange, NamespaceClaim, Resource};
use crate::wire::code::request;
use crate::wire::heartbeat::{Heartbeat, LockRequest};
use crate::wire::{json_body, send};

const NAMESPACE_BYTES_MAX: usize = 255;

/// Lets a request in `namespace` pass, refuses it, or holds its connection until the namespace has what it names.
#[cold]
pub fn check(incoming: &mut Incoming<'_>, namespace: &str) -> Result<(), Declined> {
    if namespace.len() > NAMESPACE_BYTES_MAX {
        return Err(ErrorKind::Invalid
            .because(format!("a namespace takes at most {NAMESPACE_BYTES_MAX} bytes"))
            .into());
    }
    let consumers = incoming.shared.consumers.load();
    let mut unclaimed = Vec::new();
    for resource in resources(incoming)? {
        match consumers.catalog.namespace(&resource) {
            Some(owner) if **owner == *namespace => {}
            Some(owner) => return Err(clash(&resource, owner, namespace).into()),
            None => unclaimed.push(resource),
        }
    }
    // Only use makes a claim, and only on what exists, so that a deletion always ends it.
    let code = incoming.header.code;
    let is_use =
        send::is_send(code) || matches!(code, request::PULL | request::LITE_PULL | request::HEARTBEAT);
    unclaimed.retain(|resource| match resource {
        Resource::Topic(name) => is_use && incoming.catalog.topic(name).is_some(),
        Resource::Group(name) => {
            code == request::HEARTBEAT || (is_use && consumers.catalog.group(name).is_some())
        }
    });
    if unclaimed.is_empty() {
        return Ok(());
    } else if let Some(error) = incoming.connection.topic_refusal.take() {
        return Err(error.into());
    }
    let permit = incoming.connection.session.permit(Pool::Control, 512 * unclaimed.len());
    incoming.mailbox.tell_coordinator(Request::ClaimNamespace {
        permit,
        namespace: namespace.into(),
        resources: unclaimed,
    });
    Err(Declined::Blocked(Blocked::Topic))
}

/// The topics and groups that a request names, apart from those that all clients share.
fn resources(incoming: &Incoming<'_>) -> Result<Vec<Resource>, RequestError> {
    let (fields, mut found) = (&incoming.header.fields, Vec::new());
    match incoming.header.code {
        code if send::is_send(code) => found.extend(topic(send::topic(fields)?)),
        request::HEARTBEAT => {
            for consumer in json_body::<Heartbeat>("heartbeat", incoming.body)?.consumer_data_set {
                found.extend(group(&consumer.group_name));
            }
        }
        request::LOCK_QUEUES | request::UNLOCK_QUEUES => {
            found.extend(group(&json_body::<LockRequest>("lock request", incoming.body)?.consumer_group));
        }
        _ => {
            found.extend(fields.field("topic").value.and_then(topic));
            let groups = ["consumerGroup", "group", "groupName"].map(|name| fields.field(name).value);
            found.extend(groups.into_iter().flatten().filter_map(group));
        }
    }
    Ok(found)
}

fn topic(name: &str) -> Option<Resource> {
    match name.strip_prefix(names::RETRY_PREFIX) {
        Some(name) => group(name),
        None if names::is_system_topic(name) && !names::is_group_topic(name) => None,
        None => Some(Resource::Topic(name.into())),
    }
}

fn group(name: &str) -> Option<Resource> {
    names::check_group(name)
        .ok()
        .filter(|&name| name != names::TOOLS_GROUP)
        .map(|name| Resource::Group(name.into()))
}

fn clash(resource: &Resource, owner: &str, namespace: &str) -> RequestError {
    let (kind, name) = match resource {
        Resource::Topic(name) => ("topic", name),
        Resource::Group(name) => ("group", name),
    };
    let remark = format!(
        "{kind} {name} is in use by the namespace {}, so {} cannot use it: namespaceV2 does not keep names apart. \
         Use the namespace setting that adds a prefix (setNamespace), which gives each namespace its own NAMESPACE%{name}",
        excerpt(owner),
        excerpt(namespace),
    );
    ErrorKind::Denied.because(remark)
}

impl Coordinator {
    /// The connection offers its request again, and is refused then if another namespace was quicker.
    pub(super) fn claim_namespace(
        &mut self,
        permit: Permit,
        namespace: &Name,
        resources: Vec<Resource>,
        cx: &mut Context<'_>,
    ) {
        let mut error = None;
        for resource in resources {
            error = self.check_memory().err();
            if error.is_none() && self.tentative.namespace(&resource).is_none() {
                let claim = NamespaceClaim { resource, namespace: namespace.clone() };
                self.note(TopicId::NONE, CatalogChange::Namespace(claim), cx);
            }
        }
        if error.is_some() || self.is_log_closed() {
            cx.mailbox.send(permit.session().shard, ShardMessage::Resume(permit, error));
        } else {
            cx.appender.after_staged(Then::Resume(permit), cx.now);
        }
    }
}
