//! The protocol's request and response codes.

/// A binary header has 16 bits for the code, and Java writes only the low bits of the codes that need more.
pub fn widen(short: i16) -> i32 {
    use request::{ACKNOWLEDGE, ACKNOWLEDGE_BATCH, CHANGE_INVISIBLE_TIME, POP};
    let long = [POP, ACKNOWLEDGE, CHANGE_INVISIBLE_TIME, ACKNOWLEDGE_BATCH];
    long.into_iter().find(|&code| code as i16 == short).unwrap_or(short.into())
}

/// What a request asks for.
pub mod request {
    pub const SEND: i32 = 10;
    pub const PULL: i32 = 11;
    pub const FIND_BY_KEY: i32 = 12;
    pub const QUERY_OFFSET: i32 = 14;
    pub const COMMIT_OFFSET: i32 = 15;
    pub const UPDATE_TOPIC: i32 = 17;
    pub const UPDATE_TOPICS: i32 = 18;
    pub const ALL_TOPIC_CONFIGS: i32 = 21;
    pub const UPDATE_BROKER_CONFIG: i32 = 25;
    pub const BROKER_CONFIG: i32 = 26;
    pub const BROKER_STATUS: i32 = 28;
    pub const SEARCH_OFFSET: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const EARLIEST_STORE_TIME: i32 = 32;
    pub const FIND_BY_POSITION: i32 = 33;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER_CLIENT: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const END_TRANSACTION: i32 = 37;
    pub const GROUP_MEMBERS: i32 = 38;
    pub const CHECK_TRANSACTION: i32 = 39;
    pub const MEMBERS_CHANGED: i32 = 40;
    pub const LOCK_QUEUES: i32 = 41;
    pub const UNLOCK_QUEUES: i32 = 42;
    /// Only Apache's broker takes this.
    pub const ALL_OFFSETS: i32 = 43;
    pub const CHECK_FILTER: i32 = 46;
    pub const PUT_VALUE: i32 = 100;
    pub const GET_VALUE: i32 = 101;
    pub const DELETE_VALUE: i32 = 102;
    pub const REGISTER_BROKER: i32 = 103;
    pub const UNREGISTER_BROKER: i32 = 104;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER_INFO: i32 = 106;
    pub const UPDATE_GROUP: i32 = 200;
    pub const ALL_GROUP_CONFIGS: i32 = 201;
    pub const TOPIC_STATS: i32 = 202;
    pub const CONSUMER_CONNECTIONS: i32 = 203;
    pub const PRODUCER_CONNECTIONS: i32 = 204;
    pub const WIPE_WRITE_PERM: i32 = 205;
    pub const TOPIC_LIST: i32 = 206;
    pub const DELETE_GROUP: i32 = 207;
    pub const GROUP_PROGRESS: i32 = 208;
    pub const DELETE_TOPIC: i32 = 215;
    pub const DELETE_ROUTE: i32 = 216;
    /// Only Apache's name server takes this.
    pub const ADD_ROUTE: i32 = 217;
    /// To a client.
    pub const MOVE_OFFSETS: i32 = 220;
    pub const CONSUMER_STATUS: i32 = 221;
    pub const RESET_OFFSETS: i32 = 222;
    pub const CLUSTER_TOPICS: i32 = 224;
    pub const UPDATE_GROUPS: i32 = 225;
    pub const TOPIC_GROUPS: i32 = 300;
    /// Of a name server, and of a broker.
    pub const ROUTED_SYSTEM_TOPICS: i32 = 304;
    pub const SYSTEM_TOPICS: i32 = 305;
    pub const RUNNING_INFO: i32 = 307;
    pub const CONSUME_DIRECTLY: i32 = 309;
    /// A send whose fields have one-letter names.
    pub const SEND_SHORT: i32 = 310;
    pub const RATES: i32 = 315;
    pub const ALL_PROGRESS: i32 = 317;
    pub const SEND_BATCH: i32 = 320;
    pub const INDEX_ENTRIES: i32 = 321;
    pub const REPLY: i32 = 324;
    pub const REPLY_SHORT: i32 = 325;
    pub const PUSH_REPLY: i32 = 326;
    pub const ADD_WRITE_PERM: i32 = 327;
    pub const ALL_PRODUCERS: i32 = 328;
    pub const DELETE_EXPIRED: i32 = 329;
    pub const TOPIC_CONFIG: i32 = 351;
    pub const GROUP_CONFIG: i32 = 352;
    pub const LITE_PULL: i32 = 361;
    pub const RECALL: i32 = 370;
    pub const ASSIGNMENT: i32 = 400;
    pub const SET_CONSUME_MODE: i32 = 401;
    /// Only Apache's broker takes this.
    pub const ALL_CONSUME_MODES: i32 = 402;
    pub const REPLICATION_STATUS: i32 = 907;
    /// These three go to RocketMQ's controller, and here to a name server.
    pub const ELECT_PRIMARY: i32 = 1002;
    pub const CONTROLLER_INFO: i32 = 1005;
    pub const IN_SYNC_SETS: i32 = 1006;
    pub const EPOCHS: i32 = 1007;
    pub const CREATE_USER: i32 = 3001;
    pub const UPDATE_USER: i32 = 3002;
    pub const DELETE_USER: i32 = 3003;
    pub const GET_USER: i32 = 3004;
    pub const LIST_USERS: i32 = 3005;
    pub const CREATE_ACL: i32 = 3006;
    pub const UPDATE_ACL: i32 = 3007;
    pub const DELETE_ACL: i32 = 3008;
    pub const GET_ACL: i32 = 3009;
    pub const LIST_ACLS: i32 = 3010;
    pub const POP: i32 = 200_050;
    pub const ACKNOWLEDGE: i32 = 200_051;
    pub const CHANGE_INVISIBLE_TIME: i32 = 200_053;
    pub const ACKNOWLEDGE_BATCH: i32 = 200_151;

    // Kerolox's own.
    pub const RESIZE_TOPIC: i32 = 9001;
    pub const TOPIC_STATUS: i32 = 9002;
    pub const CREATE_ORDERED_TOPIC: i32 = 9003;
    pub const CLUSTER_STATUS: i32 = 9004;
    pub const HAND_OVER: i32 = 9005;
    pub const REPLACE_VOTER: i32 = 9006;
    pub const GROUP_STATUS: i32 = 9007;
    pub const LATENCY: i32 = 9008;
    pub const TOPIC_READERS: i32 = 9009;
    pub const LIST_ACCOUNTS: i32 = 9010;
    pub const EDIT_ACCOUNT: i32 = 9011;
    pub const BROKER_REPORT: i32 = 9012;
    pub const MIGRATE: i32 = 9013;
    pub const IMPORT: i32 = 9014;
    /// A node that relays a connection begins it with this, to say who the client is.
    pub const RELAYED_FOR: i32 = 9015;
    pub const EDIT_TOPIC: i32 = 9016;
}

/// How a request ended. [`super::Refusal`] gives each kind of error its code.
pub mod response {
    pub const SUCCESS: i32 = 0;
    /// For a send, "unknown": it has its place in the log and may yet be delivered.
    pub const SYSTEM_ERROR: i32 = 1;
    /// Only Apache's broker gives this, and the two timeouts below.
    pub const SYSTEM_BUSY: i32 = 2;
    pub const REQUEST_CODE_NOT_SUPPORTED: i32 = 3;
    pub const FLUSH_DISK_TIMEOUT: i32 = 10;
    pub const FLUSH_REPLICA_TIMEOUT: i32 = 12;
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
    pub const GROUP_NOT_EXIST: i32 = 26;
    pub const INVALID_PARAMETER: i32 = 29;
    pub const CONSUMER_NOT_ONLINE: i32 = 206;
    pub const NO_MESSAGE: i32 = 208;
    pub const POLLING_TIMEOUT: i32 = 210;
    pub const ILLEGAL_OPERATION: i32 = 604;
}
