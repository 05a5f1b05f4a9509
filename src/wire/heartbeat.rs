//! The JSON bodies that clients send: heartbeats, queue locks and filter checks.
//!
//! C++ clients send enums as numbers and `subVersion` as a string, and leave out what is empty; Go sends null
//! for it. `codeSet` is wrong in both, so it is never read.

use serde::de::{DeserializeSeed, Error};
use serde::{Deserialize, Deserializer};

use super::header::Scalar;
use crate::model::MessageQueue;

/// Lists every producer and consumer in one client process.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    #[serde(rename = "clientID")]
    pub client_id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub consumer_data_set: Vec<Consumer>,
    #[serde(default, deserialize_with = "or_default")]
    pub producer_data_set: Vec<Producer>,
    /// The subscriptions are left out, because they have not changed.
    #[serde(default, deserialize_with = "or_default")]
    pub without_sub: bool,
}

/// A producer group that a heartbeat lists.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Producer {
    pub group_name: String,
}

/// A consumer group that a heartbeat lists, with this member's settings.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Consumer {
    pub group_name: String,
    #[serde(default, rename = "messageModel", deserialize_with = "is_broadcast")]
    pub is_broadcast: bool,
    /// The application pulls, rather than being called.
    #[serde(default, rename = "consumeType", deserialize_with = "is_active")]
    pub is_active: bool,
    #[serde(default, deserialize_with = "scalar")]
    pub consume_from_where: String,
    #[serde(default, deserialize_with = "or_default")]
    pub subscription_data_set: Vec<Subscription>,
}

/// A topic and the filter with which a consumer reads it.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct Subscription {
    pub topic: String,
    #[serde(default, deserialize_with = "or_default")]
    pub sub_string: String,
    #[serde(default, deserialize_with = "or_default")]
    pub expression_type: String,
    #[serde(default, deserialize_with = "version")]
    pub sub_version: i64,
}

/// Asks whether the broker can parse a filter, before a consumer starts.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterCheck {
    pub subscription_data: Subscription,
}

/// Asks to lock or to unlock queues for an orderly consumer.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LockRequest {
    pub consumer_group: String,
    pub client_id: String,
    #[serde(default, deserialize_with = "or_default")]
    pub mq_set: Vec<MessageQueue>,
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(json: D) -> Result<T, D::Error> {
    Option::deserialize(json).map(Option::unwrap_or_default)
}

fn scalar<'de, D: Deserializer<'de>>(json: D) -> Result<String, D::Error> {
    let mut text = String::new();
    Scalar(&mut text).deserialize(json)?;
    Ok(text)
}

fn is_broadcast<'de, D: Deserializer<'de>>(json: D) -> Result<bool, D::Error> {
    // Go spells it BroadCasting.
    scalar(json).map(|model| model == "0" || model.eq_ignore_ascii_case("BROADCASTING"))
}

fn is_active<'de, D: Deserializer<'de>>(json: D) -> Result<bool, D::Error> {
    scalar(json).map(|kind| kind == "0" || kind == "CONSUME_ACTIVELY")
}

fn version<'de, D: Deserializer<'de>>(json: D) -> Result<i64, D::Error> {
    scalar(json)?.parse().map_err(|_| D::Error::custom("subVersion is not a whole number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_habits_of_cpp_and_go_are_taken() {
        let body = br#"{"clientID":"c","producerDataSet":null,"consumerDataSet":[
            {"groupName":"cpp","consumeType":1,"messageModel":0,"consumeFromWhere":4,
             "subscriptionDataSet":[{"topic":"t","subString":"a","subVersion":"17","codeSet":[0]}]},
            {"groupName":"go","messageModel":"Clustering","subscriptionDataSet":null}]}"#;
        let heartbeat: Heartbeat = serde_json::from_slice(body).unwrap();
        let [cpp, go] = &heartbeat.consumer_data_set[..] else { panic!("two consumers") };
        assert_eq!((cpp.is_broadcast, &*cpp.consume_from_where), (true, "4"));
        assert_eq!(cpp.subscription_data_set[0].sub_version, 17);
        assert_eq!((go.is_broadcast, go.subscription_data_set.len()), (false, 0));
    }
}
