//! The frame around every page: its title, its stylesheet and the navigation.

use maud::{Markup, PreEscaped, html};

use crate::cluster::LocalBroker;
use crate::plot;

/// The part of the console that a page belongs to.
#[derive(Clone, Copy, PartialEq)]
pub enum Tab {
    Overview,
    Topics,
    Groups,
    Messages,
    Latency,
    Cluster,
    None,
}

const TABS: [(Tab, &str, &str); 6] = [
    (Tab::Overview, "Overview", "./"),
    (Tab::Topics, "Topics", "topics"),
    (Tab::Groups, "Groups", "groups"),
    (Tab::Messages, "Messages", "messages/"),
    (Tab::Latency, "Latency", "latency"),
    (Tab::Cluster, "Cluster", "cluster"),
];

/// A page without its frame.
pub struct Page {
    tab: Tab,
    title: String,
    body: Markup,
}

impl Page {
    pub fn new(tab: Tab, title: impl Into<String>, body: Markup) -> Page {
        Page { tab, title: title.into(), body }
    }
}

/// All links are relative to the console's root, so that it also works under a proxy's prefix.
pub fn frame(Page { tab, title, body }: Page, local: &LocalBroker, path: &str) -> String {
    let root = "../".repeat(path.matches('/').count().saturating_sub(1));
    // On the other pages, a reload would interrupt someone who types or copies.
    let reloads = matches!(tab, Tab::Overview | Tab::Latency | Tab::Cluster);
    let head = html! {
        @if !root.is_empty() { base href=(root); }
        @if reloads { meta http-equiv="refresh" content="10"; }
        style { (PreEscaped(include_str!("style.css"))) }
    };
    let body = html! {
        header {
            a.brand href="./" { "Kerolox" }
            span.muted { (local.name) " of " (local.cluster) }
            nav { @for (it, name, link) in TABS { a href=(link) aria-current=[(it == tab).then_some("page")] { (name) } } }
        }
        (body)
    };
    plot::page(&format!("{title} · {}", local.name), head, body)
}
