//! Tells a person why a consumer group is behind, and what to do about it.

use std::time::Duration;

use maud::html;

use super::lag::{Cause, QueueLag, Reading};
use super::widgets::{Note, Tone, count, queue_address, rate, roughly, topic_link};

pub fn age(waited: Duration) -> String {
    if waited == Duration::MAX { "an unknown time".into() } else { roughly(waited) }
}

pub fn explain(topic: &str, reading: &Reading, cause: Cause) -> Note {
    let (stored, pulled) = (rate(Some(reading.stored_per_second)), rate(Some(reading.pace())));
    let first_of = |queue: &QueueLag| {
        html! {
            a href=(queue_address(topic, queue.id, queue.offset)) { "offset " (queue.offset) " of queue " (queue.id) }
            ", which has waited for " (age(queue.waited))
        }
    };
    let oldest = reading.oldest().map(first_of).unwrap_or_default();
    let oldest_held = reading.oldest_held().map_or_else(|| oldest.clone(), first_of);
    let (members, queues) = (reading.members, reading.queues.len());
    let (tone, reason, remedy) = match cause {
        Cause::Forbidden => (
            Tone::Bad,
            html! { "the broker turns its consumers away" },
            html! { "Give the topic and the broker the permission to be read, and check that consuming is enabled for the group." },
        ),
        Cause::Offline => (
            Tone::Warn,
            html! { "no member is online" },
            html! { "Start a consumer in this group, and it goes on where the group left off." },
        ),
        Cause::KeepingUp => {
            (Tone::Good, html! { "they have only just arrived" }, html! { "The group is keeping up." })
        }
        Cause::Unfinished => (
            Tone::Warn,
            html! { "its members have been given messages that they have not finished" },
            html! { "The oldest is " (oldest_held) ". A consumer is stuck on that message, or is very slow." },
        ),
        Cause::NotTaking => (
            Tone::Warn,
            html! { "its members are taking none" },
            html! { "They are online, so look for one that is paused, or is stuck on " (oldest) "." },
        ),
        Cause::OneQueue(id) => (
            Tone::Warn,
            html! { "queue " (id) " holds most of them" },
            html! {
                "The group is at " (reading.queues.iter().find(|it| it.id == id).map(first_of).unwrap_or_default()) ". "
                "The member that pulls this queue is slow or is stuck on that message, or one key gets most of the messages."
            },
        ),
        Cause::TooSlow => (
            Tone::Warn,
            html! { "its members are slower than the producers" },
            html! {
                "The topic gets " (stored) " messages a second, and the group gets through " (pulled) ". "
                @if reading.has_leases { "Add members. They share all the queues." }
                @else if members < queues { "Add members: the topic has " (count(queues, "queue")) " for its " (count(members, "member")) "." }
                @else { "Each queue has a member already, so make them faster, or add both queues and members." }
            },
        ),
        Cause::CatchingUp(time) => (
            Tone::Warn,
            html! { "it is still catching up" },
            html! { "It gets through " (pulled) " messages a second while " (stored) " arrive, so it needs about " (roughly(time)) "." },
        ),
    };
    let found = html! { "It is " (count(reading.lag(), "message")) " behind on " (topic_link(topic)) ", because " (reason) "." };
    Note::new(tone, found, remedy)
}
