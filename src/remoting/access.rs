//! The rights that each request needs, on a broker or a name server. A request that is not listed is denied.
//!
//! Every name is read in the way that its handler reads it, so a request cannot show one here and another there.

use super::audit;
use crate::model::{ErrorKind, Result, names};
use crate::security::{Accounts, ClusterRight, Login, Principal, Right, Source};
use crate::wire::admin::{self, GroupConfigs, SIZE_LIMIT_ONLY, TopicSettingsList};
use crate::wire::auth;
use crate::wire::heartbeat::{Heartbeat, LockRequest};
use crate::wire::pop::{AssignmentRequest, BatchAcknowledgement, ModeRequest};
use crate::wire::pull::FLAG_COMMIT;
use crate::wire::signature::ACCESS_KEY;
use crate::wire::unsupported::{reason, unsupported};
use crate::wire::{Command, GroupConfig, Header, json_body, request, send};

/// Where `mqadmin` keeps a value for each topic that it calls ordered.
const TOPIC_NAMESPACE: &str = "ORDER_TOPIC_CONFIG";
const VOUCHER: &str = "voucher";

/// Authenticates a request, and checks its rights. It returns false for a public route lookup, which has no principal.
pub fn admit(accounts: &Accounts, login: &mut Login, header: &Header, body: &[u8]) -> Result<bool> {
    if accounts.has_public_routes && header.code == request::ROUTE {
        return Ok(false);
    }
    // C++ clients without credentials send an empty key.
    let access_key = header.fields.field(ACCESS_KEY).value.filter(|key| !key.is_empty());
    let account = login.identify(accounts, access_key, |key| key.has_signed(header, body))?;
    check(account, header, body, &accounts.reply_topic)
        .inspect_err(|error| audit::denied(account, header, error))?;
    Ok(true)
}

/// Takes another node's word for who its client is. Only a node of this cluster can make a voucher that is believed.
pub fn believe_relay(accounts: &Accounts, login: &mut Login, header: &Header) {
    if let Some(source) = header.fields.field(VOUCHER).value.and_then(|voucher| accounts.believe(voucher)) {
        login.set_source(source);
    }
}

/// The frame with which a relay begins its connection to the primary. It is empty without a peer secret.
pub fn introduce(accounts: &Accounts, client: &Source) -> Vec<u8> {
    let mut frame = Vec::new();
    if let Some(voucher) = accounts.vouch_for(client) {
        Command::oneway(&mut frame, request::RELAYED_FOR, 0).text(VOUCHER, &voucher).finish();
    }
    frame
}

fn check(account: &Principal, header: &Header, body: &[u8], reply_topic: &str) -> Result<()> {
    let field = |name| header.fields.field(name).text();
    let consume = || {
        account.on_topic(Right::Consume, field("topic")?)?;
        account.on_group(Right::Consume, field("consumerGroup")?)
    };
    match header.code {
        code if send::is_send(code) => account.on_topic(Right::Send, send::topic(&header.fields)?),
        request::REPLY | request::REPLY_SHORT => account.reply(send::topic(&header.fields)?, reply_topic),
        request::BROKER_CONFIG if header.fields.field(SIZE_LIMIT_ONLY).value.is_some() => Ok(()),
        request::RECALL => account.on_topic(Right::Send, field("topic")?),

        // Tools all read in the name of one group, and commit nothing.
        request::PULL | request::LITE_PULL
            if field("consumerGroup")? == names::TOOLS_GROUP
                && header.fields.field("sysFlag").number::<i32>()? & FLAG_COMMIT == 0 =>
        {
            account.on_topic(Right::Consume, field("topic")?)
        }
        request::QUERY_OFFSET if account.has(ClusterRight::Monitor) => Ok(()),
        request::PULL | request::LITE_PULL | request::QUERY_OFFSET | request::COMMIT_OFFSET => consume(),
        request::POP | request::ACKNOWLEDGE | request::CHANGE_INVISIBLE_TIME => consume(),
        request::ACKNOWLEDGE_BATCH => {
            let batch: BatchAcknowledgement = json_body("batch", body)?;
            batch.acks.iter().try_for_each(|it| account.join(&it.group, [&*it.topic].into_iter()))
        }
        // The answer tells no more of the topic than its route does.
        request::ASSIGNMENT => account.on_group(
            Right::Consume,
            &json_body::<AssignmentRequest>("assignment request", body)?.consumer_group,
        ),
        request::SET_CONSUME_MODE => {
            account.on_group(Right::Create, &json_body::<ModeRequest>("consume mode", body)?.consumer_group)
        }
        request::FIND_BY_KEY => account.on_topic(Right::Consume, field("topic")?),
        request::HEARTBEAT => {
            json_body::<Heartbeat>("heartbeat", body)?.consumer_data_set.iter().try_for_each(|it| {
                account.join(&it.group_name, it.subscription_data_set.iter().map(|it| &*it.topic))
            })
        }
        request::LOCK_QUEUES | request::UNLOCK_QUEUES => {
            let LockRequest { consumer_group, mq_set, .. } = json_body("lock request", body)?;
            account.join(&consumer_group, mq_set.iter().map(|queue| &*queue.topic))
        }

        // These name a message by its physical offset. Their handlers check its topic once they have read it.
        request::FIND_BY_POSITION | request::END_TRANSACTION => Ok(()),
        request::SEND_BACK => account.on_group(Right::Consume, field("group")?),
        request::CONSUME_DIRECTLY => account.on_group(Right::Update, field("consumerGroup")?),

        // Every client needs these. A route is no use without a right on its topic.
        request::ROUTE | request::CLUSTER_INFO | request::UNREGISTER_CLIENT | request::CHECK_FILTER => Ok(()),

        // The brokers of a topic ask each other this, as the account with which they register.
        request::TOPIC_READERS if account.has(ClusterRight::Register) => Ok(()),

        request::TOPIC_READERS
        | request::MAX_OFFSET
        | request::MIN_OFFSET
        | request::SEARCH_OFFSET
        | request::EARLIEST_STORE_TIME
        | request::TOPIC_STATS
        | request::TOPIC_STATUS
        | request::TOPIC_GROUPS
        | request::INDEX_ENTRIES
        | request::TOPIC_CONFIG => account.see_topic(field("topic")?),
        request::GROUP_MEMBERS | request::CONSUMER_CONNECTIONS => account.see_group(field("consumerGroup")?),
        request::GROUP_PROGRESS | request::GROUP_STATUS => {
            account.see_group(field("consumerGroup")?)?;
            admin::named_topics(&header.fields).try_for_each(|topic| account.see_topic(topic))
        }
        request::GROUP_CONFIG => account.see_group(field("group")?),

        request::UPDATE_TOPIC
        | request::RESIZE_TOPIC
        | request::CREATE_ORDERED_TOPIC
        | request::EDIT_TOPIC => account.on_topic(Right::Create, field("topic")?),
        request::UPDATE_TOPICS => {
            let topics = json_body::<TopicSettingsList>("list of topics", body)?.topic_config_list;
            topics.iter().try_for_each(|it| account.on_topic(Right::Create, &it.topic_name))
        }
        request::DELETE_TOPIC | request::DELETE_ROUTE => account.on_topic(Right::Delete, field("topic")?),
        request::PUT_VALUE | request::DELETE_VALUE
            if field("namespace")? == TOPIC_NAMESPACE && !account.has(ClusterRight::Admin) =>
        {
            account.on_topic(Right::Create, field("key")?)
        }
        request::UPDATE_GROUP => account
            .on_group(Right::Create, &json_body::<GroupConfig>("group configuration", body)?.group_name),
        request::UPDATE_GROUPS => {
            let groups = json_body::<GroupConfigs>("list of groups", body)?.group_config_list;
            groups.iter().try_for_each(|it| account.on_group(Right::Create, &it.group_name))
        }
        request::DELETE_GROUP => account.on_group(Right::Delete, field("groupName")?),
        request::RUNNING_INFO => account.on_group(Right::Update, field("consumerGroup")?),
        request::RESET_OFFSETS => {
            account.on_group(Right::Update, field("group")?)?;
            account.on_topic(Right::Consume, field("topic")?)
        }

        request::TOPIC_LIST
        | request::CLUSTER_TOPICS
        | request::SYSTEM_TOPICS
        | request::ROUTED_SYSTEM_TOPICS
        | request::ALL_TOPIC_CONFIGS
        | request::ALL_GROUP_CONFIGS
        | request::BROKER_CONFIG
        | request::BROKER_STATUS
        | request::PRODUCER_CONNECTIONS
        | request::RATES
        | request::LATENCY
        | request::GET_VALUE
        | request::ALL_PROGRESS
        | request::ALL_PRODUCERS
        | request::BROKER_REPORT
        | request::REPLICATION_STATUS
        | request::EPOCHS
        | request::CONTROLLER_INFO
        | request::IN_SYNC_SETS
        | request::CLUSTER_STATUS => account.on_cluster(ClusterRight::Monitor),
        request::HAND_OVER
        | request::ELECT_PRIMARY
        | request::REPLACE_VOTER
        | request::PUT_VALUE
        | request::DELETE_VALUE
        | request::WIPE_WRITE_PERM
        | request::ADD_WRITE_PERM
        | request::UPDATE_BROKER_CONFIG
        | request::DELETE_EXPIRED
        | request::MIGRATE => account.on_cluster(ClusterRight::Admin),
        request::IMPORT => {
            account.on_cluster(ClusterRight::Admin)?;
            account.on_topic(Right::Send, field("topic")?)
        }

        // Every account may look at itself.
        request::GET_USER if field("username")? == &**account.name() => Ok(()),
        request::GET_ACL if auth::account_in(field("subject")?)? == &**account.name() => Ok(()),
        request::CREATE_USER..=request::LIST_ACLS | request::LIST_ACCOUNTS | request::EDIT_ACCOUNT => {
            account.on_cluster(ClusterRight::Accounts)
        }
        request::REGISTER_BROKER | request::UNREGISTER_BROKER => account.on_cluster(ClusterRight::Register),

        other if reason(other).is_some() => Err(unsupported(other)),
        other => Err(ErrorKind::Denied
            .because(format!("no right allows request code {other}, which is not supported"))),
    }
}
