//! The refusal of a request that Kerolox does not serve. One that RocketMQ's tools make says why it does not apply.

use crate::model::{ErrorKind, RequestError};

pub fn unsupported(request_code: i32) -> RequestError {
    let refusal = format!("request code {request_code} is not supported");
    ErrorKind::Unsupported.because(match reason(request_code) {
        Some(reason) => format!("{refusal}: {reason}"),
        None => refusal,
    })
}

/// `docs/reference/mqadmin.md` says which command makes each of these requests.
pub fn reason(request_code: i32) -> Option<&'static str> {
    Some(match request_code {
        306 => "an index goes with its segment, so there is none to clean",
        316 => "a deleted topic leaves no files behind",
        318 | 319 => "the name server has no settings apart from those of `kerolox serve`",
        354 | 355 => "Kerolox keeps everything in its log, and has no RocksDB",
        513 => "Kerolox has no static topics: `kerolox topic resize` changes a topic's queues without loss",
        902 | 903 => "Kerolox has no broker container: start or stop a `kerolox serve` for each broker",
        908 => "a replica counts only what it has synced, so there is no flush offset to reset",
        1009 | 1010 => "the controller has no settings apart from those of `kerolox serve`",
        1011 => {
            "the controller forgets a node by itself, and `kerolox cluster replace-voter` replaces a voter"
        }
        2001..=2003 => {
            "old messages are always read at a lower priority than writes: give an account a quota to limit it"
        }
        2004 => "the log is read without the page cache, so there is no read-ahead mode",
        5001 => "Kerolox has one timer engine",
        200_056 => "leases are records in the log, so there is nothing to export",
        200_070..=200_079 => "Kerolox has no lite topics",
        _ => return None,
    })
}
