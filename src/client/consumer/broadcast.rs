//! What only a broadcast member does: it fixes where it begins on a new topic, and tells brokers how far it is.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::{Member, Membership, OffsetFile, QueueClient};
use crate::client::Result;
use crate::client::raw::{LISTING_REQUESTS, Response};
use crate::model::MessageQueue;
use crate::wire::admin::encode_table;

/// Saves a starting offset for each queue of the topics that the member has never read.
///
/// This is the only time at which a member asks for a queue's end. A queue that does not answer now gets no offset, and
/// is treated like one that is added later.
pub async fn begin_new_topics(
    member: &Arc<Member>,
    membership: &Membership,
    file: &OffsetFile,
    mut topics: Vec<String>,
) -> Result<()> {
    topics.retain(|topic| !file.knows(topic));
    let mut lookups = Vec::new();
    for (queue, filter) in membership.queues().filter(|(queue, _)| topics.contains(&queue.topic)) {
        let (_, address) = watch::channel(membership.address(queue).cloned());
        let client =
            QueueClient { member: member.clone(), queue: queue.clone(), filter: filter.clone(), address };
        lookups.push(find_start(client));
    }
    let starts: Vec<_> = stream::iter(lookups).buffer_unordered(LISTING_REQUESTS).collect().await;
    file.begin(topics, starts.into_iter().flatten().collect()).await
}

async fn find_start(client: QueueClient) -> Option<(MessageQueue, u64)> {
    match client.offset_at(client.member.start).await {
        Ok(offset) => Some((client.queue, offset)),
        Err(error) => {
            tracing::warn!(
                "cannot find the start of {:?}, so older messages may come too: {error}",
                client.queue
            );
            None
        }
    }
}

/// The body of the answer to a broker that asks for the member's offsets in a topic (request 221). Kerolox keeps a copy
/// of them, and a shrink waits for them.
pub fn progress(file: &OffsetFile, question: &Response) -> Vec<u8> {
    let topic = question.header.fields.field("topic").value.unwrap_or_default();
    let mut body = br#"{"consumerTable":{},"messageQueueTable":"#.to_vec();
    encode_table(&mut body, file.offsets_in(topic).into_iter());
    body.push(b'}');
    body
}
