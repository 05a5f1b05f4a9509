//! The protocol's request and response codes.

pub mod request {
    pub const SEND: i32 = 10;
    pub const PULL: i32 = 11;
    pub const QUERY_OFFSET: i32 = 14;
    pub const COMMIT_OFFSET: i32 = 15;
    pub const UPDATE_TOPIC: i32 = 17;
    pub const SEARCH_OFFSET: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const EARLIEST_STORE_TIME: i32 = 32;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER_CLIENT: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const GROUP_MEMBERS: i32 = 38;
    pub const MEMBERS_CHANGED: i32 = 40;
    pub const LOCK_QUEUES: i32 = 41;
    pub const UNLOCK_QUEUES: i32 = 42;
    pub const CHECK_FILTER: i32 = 46;
    pub const REGISTER_BROKER: i32 = 103;
    pub const UNREGISTER_BROKER: i32 = 104;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER_INFO: i32 = 106;
    pub const TOPIC_STATS: i32 = 202;
    pub const TOPIC_LIST: i32 = 206;
    pub const DELETE_TOPIC: i32 = 215;
    pub const DELETE_ROUTE: i32 = 216;
    pub const CONSUMER_STATUS: i32 = 221;
    /// A send whose fields have one-letter names.
    pub const SEND_SHORT: i32 = 310;
    pub const SEND_BATCH: i32 = 320;
    pub const TOPIC_CONFIG: i32 = 351;
    pub const LITE_PULL: i32 = 361;

    // Kerolox's own.
    pub const RESIZE_TOPIC: i32 = 9001;
    pub const TOPIC_STATUS: i32 = 9002;
    pub const CREATE_ORDERED_TOPIC: i32 = 9003;
    pub const CLUSTER_STATUS: i32 = 9004;
    pub const HAND_OVER: i32 = 9005;
    pub const REPLACE_VOTER: i32 = 9006;
}

pub mod response {
    pub const SUCCESS: i32 = 0;
    /// For a send, "unknown": it has its place in the log and may yet be delivered.
    pub const SYSTEM_ERROR: i32 = 1;
    pub const REQUEST_CODE_NOT_SUPPORTED: i32 = 3;
    pub const MESSAGE_ILLEGAL: i32 = 13;
    /// For a send, "not stored".
    pub const SERVICE_NOT_AVAILABLE: i32 = 14;
    pub const NO_PERMISSION: i32 = 16;
    pub const TOPIC_NOT_EXIST: i32 = 17;
    pub const PULL_NOT_FOUND: i32 = 19;
    pub const PULL_RETRY_IMMEDIATELY: i32 = 20;
    pub const PULL_OFFSET_MOVED: i32 = 21;
    pub const QUERY_NOT_FOUND: i32 = 22;
    pub const SUBSCRIPTION_PARSE_FAILED: i32 = 23;
    pub const SUBSCRIPTION_NOT_EXIST: i32 = 24;
    pub const SUBSCRIPTION_NOT_LATEST: i32 = 25;
    pub const INVALID_PARAMETER: i32 = 29;
}
