//! Lists, describes, resets and deletes consumer groups.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{Cluster, Error};
use crate::wire::admin::decode_table;
use crate::wire::code::{request, response};
use crate::wire::command::Command;
use crate::wire::group::GroupReport;
use crate::wire::heartbeat::MessageQueue;
use crate::wire::names;

/// A group on one broker.
#[derive(Debug, Serialize)]
pub struct BrokerGroup {
    pub broker: String,
    #[serde(flatten)]
    pub report: GroupReport,
}

#[derive(Clone, Copy, Debug)]
pub enum ResetTo {
    /// The first message stored at or after this time, in milliseconds since 1970.
    Time(i64),
    End,
}

impl Cluster {
    pub async fn groups(&self) -> Result<BTreeSet<String>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Table {
            subscription_group_table: BTreeMap<String, IgnoredAny>,
        }
        let mut names = BTreeSet::new();
        for (_, address) in self.primaries().await? {
            let answer = self.call(&address, request::ALL_GROUP_CONFIGS, |command| command.finish()).await?;
            names.extend(answer.success()?.json::<Table>()?.subscription_group_table.into_keys());
        }
        Ok(names)
    }

    /// On each broker that knows it.
    pub async fn describe_group(&self, group: &str) -> Result<Vec<BrokerGroup>, Error> {
        let (mut brokers, mut unknown) = (Vec::new(), None);
        for (broker, address) in self.primaries().await? {
            let finish = |command: Command<'_>| command.text("consumerGroup", group).finish();
            match self.call(&address, request::GROUP_STATUS, finish).await?.success() {
                Err(error) if error.has_code(response::GROUP_NOT_EXIST) => unknown = Some(error),
                answer => brokers.push(BrokerGroup { broker, report: answer?.json()? }),
            }
        }
        unknown.filter(|_| brokers.is_empty()).map_or(Ok(brokers), Err)
    }

    /// Returns each queue's new offset.
    pub async fn reset_group(
        &self,
        group: &str,
        topic: &str,
        to: ResetTo,
    ) -> Result<Vec<(MessageQueue, u64)>, Error> {
        let time_ms = if let ResetTo::Time(time_ms) = to { time_ms.max(0) } else { -1 };
        let mut offsets = Vec::new();
        for (_, address) in self.hosts(topic).await? {
            let answer = self.call(&address, request::RESET_OFFSETS, |command| {
                let command = command.text("topic", topic).text("group", group);
                command.number("timestamp", time_ms).text("isForce", "true").finish();
            });
            let table = decode_table(&answer.await?.success()?.body, "offsetTable");
            offsets.extend(table.ok_or_else(|| Error::Malformed("the new offsets".into()))?);
        }
        offsets.sort_unstable();
        Ok(offsets)
    }

    /// With its offsets, its retries and its dead letters. Returns the brokers' names.
    pub async fn delete_group(&self, group: &str) -> Result<Vec<String>, Error> {
        let finish =
            |command: Command<'_>| command.text("groupName", group).text("cleanOffset", "true").finish();
        for topic in [names::retry_topic(group), names::dead_letter_topic(group)] {
            match self.delete_topic(&topic).await {
                Err(error) if !error.has_code(response::TOPIC_NOT_EXIST) => return Err(error),
                _ => {}
            }
        }
        self.call_each(self.primaries().await?, request::DELETE_GROUP, finish).await
    }
}
