//! Keeps two `namespaceV2` namespaces from sharing a topic or a group.
//!
//! A client with that setting leaves names as they are, and only adds its namespace to each request. The routes, the
//! tools and the stored messages know nothing of it, so two namespaces that use one name would see each other's
//! messages. The first namespace to use a topic or a group therefore has it, and any other is refused.

use super::writer::Context;
use crate::engine::api::{Blocked, Declined, NamespaceAccess, NamespaceUse};
use crate::engine::append::AfterCommit;
use crate::engine::mailbox::CoordinatorMessage;
use crate::engine::session::{Permit, Pool};
use crate::engine::submission::Submission;
use crate::log::TopicId;
use crate::model::{ErrorKind, Name, RequestError, excerpt, names};
use crate::state::change::{CatalogChange, NamespaceClaim, Resource};

const NAMESPACE_BYTES_MAX: usize = 255;

/// Runs on the session's shard. It lets a request pass, fails it, or blocks it until its namespace has what it names.
#[cold]
pub fn check_namespace(usage: NamespaceUse, cx: &mut Submission) -> Result<(), Declined> {
    let NamespaceUse { namespace, topic, groups, access } = usage;
    if namespace.len() > NAMESPACE_BYTES_MAX {
        return Err(ErrorKind::Invalid
            .because(format!("a namespace takes at most {NAMESPACE_BYTES_MAX} bytes"))
            .into());
    }
    let consumers = cx.shared.consumers.load();
    // Only use makes a claim, and only on what exists, so that a deletion always ends it.
    let makes_claim = |resource: &Resource| match (access, resource) {
        (NamespaceAccess::Inspect, _) => false,
        (_, Resource::Topic(name)) => cx.catalog.topic(name).is_some(),
        (NamespaceAccess::Use, Resource::Group(name)) => consumers.tentative.group(name).is_some(),
        (NamespaceAccess::Join, Resource::Group(_)) => true,
    };
    let mut resources = Vec::new();
    for resource in
        topic.and_then(topic_resource).into_iter().chain(groups.iter().filter_map(|it| group_resource(it)))
    {
        match consumers.tentative.namespace(&resource) {
            Some(owner) if **owner != *namespace => return Err(clash(&resource, owner, namespace).into()),
            None if makes_claim(&resource) => resources.push(resource),
            _ => {}
        }
    }
    if resources.is_empty() {
        return Ok(());
    } else if let Some(error) = cx.from.catalog_error {
        return Err(error.clone().into());
    }
    let permit = cx.from.session.permit(Pool::Control, 512 * resources.len());
    cx.mailbox.tell_coordinator(CoordinatorMessage::ClaimNamespace {
        permit,
        namespace: namespace.into(),
        resources,
    });
    Err(Declined::Blocked(Blocked::Catalog))
}

/// The session submits its request again afterwards, and is refused then if another namespace was quicker.
pub fn claim(permit: Permit, namespace: &Name, resources: Vec<Resource>, cx: &mut Context) {
    for resource in resources {
        if let Err(error) = cx.check_memory() {
            return cx.mailbox.resume(permit, Some(error));
        }
        if cx.catalog().namespace(&resource).is_none() {
            let claim = NamespaceClaim { resource, namespace: namespace.clone() };
            cx.note(TopicId::NONE, CatalogChange::Namespace(claim));
        }
    }
    if cx.shared.is_log_closed() {
        cx.mailbox.resume(permit, None);
    } else {
        cx.appender.after_commit(AfterCommit::Resume(permit), cx.now);
    }
}

/// `None` for a topic that all clients share. A retry topic belongs with its group.
fn topic_resource(name: &str) -> Option<Resource> {
    match name.strip_prefix(names::RETRY_PREFIX) {
        Some(group) => group_resource(group),
        None if names::is_system_topic(name) && !names::is_group_topic(name) => None,
        None => Some(Resource::Topic(name.into())),
    }
}

fn group_resource(name: &str) -> Option<Resource> {
    if name == names::TOOLS_GROUP || names::check_group(name).is_err() {
        return None;
    }
    Some(Resource::Group(name.into()))
}

fn clash(resource: &Resource, owner: &str, namespace: &str) -> RequestError {
    let (kind, name) = match resource {
        Resource::Topic(name) => ("topic", name),
        Resource::Group(name) => ("group", name),
    };
    ErrorKind::Denied.because(format!(
        "{kind} {name} is in use by the namespace {}, so {} cannot use it: namespaceV2 does not keep names apart. \
         Use the namespace setting that adds a prefix (setNamespace), which gives each namespace its own NAMESPACE%{name}",
        excerpt(owner),
        excerpt(namespace),
    ))
}
