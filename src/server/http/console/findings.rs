//! Finds what is wrong with this node, its cluster and its broker, for the top of the overview.

use bytesize::ByteSize;
use maud::html;

use super::widgets::{Note, Tone, count, group_link, sentence, topic_link};
use crate::metrics::{GroupRow, Overview};
use crate::model::{FaultKind, Name, Problem, Reason};
use crate::server::http::snapshot::{Serving, Snapshot};
use crate::words;

/// The most findings of each kind. The lists of topics and groups can be sorted to show the rest.
const EACH_MAX: usize = 5;

/// The most urgent come first.
pub fn all(snapshot: &Snapshot) -> Vec<Note> {
    let mut notes = of_node(snapshot);
    notes.extend(snapshot.cluster.iter().flat_map(|cluster| &cluster.problems).map(of_problem));
    if let Some(serving) = &snapshot.serving {
        notes.extend(of_broker(serving, snapshot));
        notes.extend(of_groups(&serving.overview));
        notes.extend(of_resizes(&serving.overview));
    }
    notes.sort_by_key(|note| note.tone);
    notes
}

pub fn of_problem(problem: &Problem) -> Note {
    let found = match problem.peer.as_ref().or(problem.broker.as_ref()) {
        Some(subject) => format!("{subject}: {}.", problem.found),
        None => sentence(&problem.found),
    };
    let remedy = sentence(&problem.remedy);
    // A remedy has its commands between backticks.
    let remedy = html! { @for (index, part) in remedy.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } };
    Note::new(Tone::Bad, html! { (found) }, remedy)
}

pub fn fault_in_words(fault: FaultKind) -> &'static str {
    match fault {
        FaultKind::DifferentSubscriptions => "members subscribe differently",
        FaultKind::SharedClientId => "two members share a client id",
        FaultKind::UnpulledBacklog => "messages wait in a queue that no member reads",
    }
}

fn bad(found: &str, remedy: &str) -> Note {
    Note::new(Tone::Bad, html! { (found) }, html! { (remedy) })
}

fn of_node(snapshot: &Snapshot) -> Vec<Note> {
    let mut notes = Vec::new();
    if snapshot.is_disk_stalled {
        notes.push(bad("The disk has stopped answering.", "Look at the kernel's log and at the volume."));
    }
    if snapshot.is_primary && snapshot.serving.is_none() {
        let found = format!("The shards do not all answer. Stalled shards: {}.", snapshot.stalled_shards);
        notes.push(bad(
            &found,
            "Their queues and connections are not served. Restart the broker if this lasts.",
        ));
    }
    let remedy = "In a cluster, another copy mends it. Otherwise stop the broker and run kerolox log verify.";
    notes.extend(
        snapshot.health.damage.iter().take(EACH_MAX).map(|damage| bad(&format!("{damage}."), remedy)),
    );
    if snapshot.health.mended_files > 0 {
        let found = html! { "Damage was mended in " (count(snapshot.health.mended_files, "file")) "." };
        notes.push(Note::new(Tone::Warn, found, html! { "Nothing is lost, but the disk may be failing." }));
    }
    notes
}

fn of_broker(serving: &Serving, snapshot: &Snapshot) -> Vec<Note> {
    let mut notes = Vec::new();
    if let Some(failure) = &serving.failure {
        notes.push(bad(
            &format!("No message is being stored: {failure}."),
            "Put the disk right, and restart the broker.",
        ));
    }
    let space = "Free some space, or shorten the retention with kerolox broker update.";
    if serving.is_disk_full {
        notes.push(bad("The disk is full, so sends are refused.", space));
    } else if serving.is_disk_nearly_full(snapshot.disk_free_bytes) {
        let found = html! { "Only " (ByteSize(snapshot.disk_free_bytes)) " of the disk are free." };
        notes.push(Note::new(Tone::Warn, found, html! { (space) }));
    }
    notes.extend(serving.tier.iter().flat_map(|tier| &tier.problems).map(of_problem));
    if let dropped @ 1.. = serving.overview.offsets.dropped_commits {
        let found =
            format!("The table of consumer offsets has had no room for {}.", count(dropped, "commit"));
        notes.push(bad(&found, "Delete the groups that are not used, or raise --memory."));
    }
    notes
}

fn of_groups(overview: &Overview) -> Vec<Note> {
    let mut notes = Vec::new();
    let mut add = |tone, measure: fn(&GroupRow) -> u64, found: fn(&GroupRow) -> String| {
        let mut groups: Vec<_> = overview.groups.iter().filter(|group| measure(group) > 0).collect();
        groups.sort_by_cached_key(|group| u64::MAX - measure(group));
        for (index, group) in groups.iter().enumerate().take(EACH_MAX) {
            let more = if index + 1 == EACH_MAX { groups.len() - EACH_MAX } else { 0 };
            let rest = html! { @if more > 0 { "The same goes for " a href="groups" { (count(more, "other group")) } "." } };
            notes.push(Note::new(
                tone,
                html! { "Group " (group_link(&group.name)) (found(group)) "." },
                rest,
            ));
        }
    };
    add(Tone::Bad, GroupRow::expired, |it| {
        format!(" has lost {} that expired unread", count(it.expired(), "message"))
    });
    add(
        Tone::Bad,
        |it| it.faults.len() as u64,
        |it| {
            format!(
                ": {}",
                it.faults.iter().map(|&fault| fault_in_words(fault)).collect::<Vec<_>>().join(", and ")
            )
        },
    );
    add(
        Tone::Warn,
        |it| if it.member_count == 0 { it.lag() } else { 0 },
        |it| format!(" is offline, with {} to consume", count(it.lag(), "message")),
    );
    notes.extend(falling_behind(overview));
    notes
}

/// The online groups whose lag on a topic is more than that topic gets in a quarter of a minute.
fn falling_behind(overview: &Overview) -> Vec<Note> {
    /// A smaller lag is what any consumer has in its buffer.
    const LAG_MIN: u64 = 1000;
    let online = overview.groups.iter().filter(|group| group.member_count > 0 && group.faults.is_empty());
    let lags = online.flat_map(|group| group.lags.iter().map(move |(topic, lag)| (*lag, &group.name, topic)));
    let mut lags: Vec<_> = lags.filter(|&(lag, ..)| lag >= LAG_MIN).collect();
    lags.sort_unstable_by(|a, b| b.cmp(a));
    let recently_stored = |topic| 15.0 * overview.topic(topic).and_then(|it| it.per_second).unwrap_or(0.0);
    let behind = lags.into_iter().filter(|&(lag, _, topic)| lag as f64 > recently_stored(topic));
    let note = |(lag, group, topic): (u64, &Name, &Name)| {
        let found = html! { "Group " (group_link(group)) " is " (count(lag, "message")) " behind on " (topic_link(topic)) "." };
        Note::new(Tone::Warn, found, html! { "Its page says why." })
    };
    behind.take(EACH_MAX).map(note).collect()
}

/// The resizes that wait for something which may not come by itself.
fn of_resizes(overview: &Overview) -> Vec<Note> {
    let held_up = overview.topics.iter().filter_map(|topic| {
        let blocker =
            topic.blockers.iter().find(|it| !matches!(it.reason, Reason::Behind | Reason::NotPulling))?;
        let found = html! { "The resize of " (topic_link(&topic.name)) " is held up." };
        Some(Note::new(Tone::Warn, found, html! { (sentence(&words::topic::blocker(blocker))) }))
    });
    held_up.take(EACH_MAX).collect()
}
