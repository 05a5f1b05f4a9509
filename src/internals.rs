//! What this crate's own tests, benchmarks and fuzzer use of its insides, by layer. Add to it when a test needs more.

pub mod client {
    pub use crate::client::Response;
}

pub mod cluster {
    pub use crate::cluster::controller::peer;
    pub use crate::cluster::controller::peer::{Greeting, Request};
    pub use crate::cluster::controller::store::{Store, Types};
    pub use crate::cluster::election::{ElectionPolicy, Groups, Put};
    pub use crate::cluster::reach::Reach;
    pub use crate::cluster::report::Extension;
    pub use crate::cluster::values::{BYTES_MAX, Key, Values};
    pub use crate::cluster::{LocalBroker, OtherReaders, ReaderQuery, Report, Routes, View};
}

pub mod engine {
    pub use crate::engine::api::{
        Blocked, ClientKey, ConsumerHeartbeat, CoordinatorRequest, Declined, Heartbeat, LeaseTerms, Notice,
        OffsetRequest, Outbound, Output, PullFilter, PullRequest, PullStatus, QueueName, ReceiveRequest,
        Request, RequestContext, Response, Tenure,
    };
    pub use crate::engine::{Dispatcher, Engine, Frontend, Pools, RequestId, Session, Settings, Shared};
}

pub mod flush {
    pub use crate::flush::link::{Item, Link, Message, check_frame};
    pub use crate::flush::replica::{Replica, ReplicaConfig, ReplicaError};
    pub use crate::flush::{
        Assignment, FlushCore, LogStatus, Member, Progress, Proposal, Replication, ReplicationState, Stage,
    };
}

pub mod grpc {
    pub use crate::grpc::channel::Channel;
    pub use crate::grpc::handles::{ReceiptHandle, TransactionId};
    pub use crate::grpc::{codec, messages, proto, signature};
}

pub mod log {
    pub use crate::log::files::{RAFT, VALUES, VALUES_MAGIC};
    pub use crate::log::frame::{HEADER_BYTES, Header, Stamp};
    pub use crate::log::index::tag_hash;
    pub use crate::log::recovery::Role;
    pub use crate::log::{
        ApplyError, Builder, CacheBudget, Entry, Epoch, FORMAT_VERSION, Finding, Frame, Geometry, Log,
        LogError, LogReader, Model, Position, QueueKey, Record, Replay, RetentionLimits, Runs, Segment,
        Settings, Severity, Tail, TopicId, files, index, inspect, record, recovery, repair,
    };
}

pub mod message {
    pub use crate::message::schedule::{Context, LEVEL_SECONDS, recalled_id};
    pub use crate::message::send::Item;
    pub use crate::message::{
        Draft, Layout, Message, Place, Schedule, SendRequest, decode_offset_id, place, properties,
    };
}

pub mod metrics {
    pub use crate::metrics::Count;
}

pub mod model {
    pub use crate::model::cluster_status::{GroupStatus, Role};
    pub use crate::model::queue::PERM_INHERIT;
    pub use crate::model::route::Route;
    pub use crate::model::{
        ClusterStatus, ErrorKind, FaultKind, GroupReport, Key, LatencyReport, MessageQueue, Phase,
        QueueOffset, QueueProgress, Reason, RequestError, TopicStatus,
    };
}

pub mod mutation {
    pub use crate::mutation::switches::{Guard, Mutation};
}

pub mod net {
    pub use crate::net::{Stream, Trust};
}

pub mod plot {
    pub use crate::plot::{Axis, COLOURS, Canvas, Chart, FONT, Series};
}

pub mod remoting {
    pub use crate::remoting::{Remoting, decode_pull};
}

pub mod security {
    pub use crate::security::{AccountsFile, Directory};
}

pub mod runtime {
    pub use crate::runtime::buffer::{BLOCK_BYTES, zeroed};
    pub use crate::runtime::disk::{Completion, Handle, RING_DEPTH, Result};
    pub use crate::runtime::health::{Health, HealthReport};
    pub use crate::runtime::io_path::{IoPath, check_uring};
    pub use crate::runtime::os_disk::OsDisk;
    pub use crate::runtime::replay::SeededIds;
    pub use crate::runtime::{Boot, Disk, DiskError, Doorbell, File, Now, Op, Opening, Ring, buffer};
}

pub mod server {
    pub use crate::server::roles::machine::{Next, PrimaryAction, PrimaryStatus, ReplicaAction, RoleMachine};
}

pub mod state {
    pub use crate::state::change::{CatalogChange, FORMAT_LEVEL, Lost, QueueChange, Start};
    pub use crate::state::members::Subscription;
    pub use crate::state::repair::{Losses, RepairState};
    pub use crate::state::{ConnectionId, Filter, Software, State, Target, Topic};
}

pub mod tier {
    pub use crate::log::tier::store::{Listed, Reply};
    pub use crate::log::tier::{Store, StoreError, TierSettings};
    pub use crate::tier::{find_backups, restore};
}

pub mod wire {
    pub use crate::wire::admin::{decode_table, encode_offset_table};
    pub use crate::wire::code::request;
    pub use crate::wire::frame::PREFIX_BYTES;
    pub use crate::wire::header::FLAG_ONEWAY;
    pub use crate::wire::pull::{FLAG_COMMIT, FLAG_HOLD, FLAG_SUBSCRIPTION};
    pub use crate::wire::send::Receipt;
    pub use crate::wire::signature::Signer;
    pub use crate::wire::{
        Command, Encoding, Header, Prefix, PullOffsets, RegistrationBody, response, route,
    };
}
