//! What can be wrong with a node or a cluster, in words for an operator.

use serde::{Deserialize, Serialize};

/// The most bytes in each text of a problem. Problems travel in every report of their node.
const TEXT_BYTES_MAX: usize = 400;

/// One thing that is wrong, and what to do about it. `cluster status`, `doctor` and the console list these.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Problem {
    /// A fixed name in snake case, for programs.
    pub kind: String,
    /// The broker group that it is about, if it is about one.
    pub broker: Option<String>,
    /// The peer address of the node that it is about, if it is about one.
    pub peer: Option<String>,
    /// What was found, as a clause without a full stop.
    pub found: String,
    /// What to do, as a clause without a full stop.
    pub remedy: String,
}

impl Problem {
    pub fn new(kind: &'static str, found: impl Into<String>, remedy: impl Into<String>) -> Problem {
        let (found, remedy) = (shortened(found.into()), shortened(remedy.into()));
        Problem { kind: kind.into(), broker: None, peer: None, found, remedy }
    }

    pub fn of_broker(self, broker: &str) -> Problem {
        Problem { broker: Some(broker.into()), ..self }
    }

    pub fn of_peer(self, peer: &str) -> Problem {
        Problem { peer: Some(peer.into()), ..self }
    }

    /// The node or the group that it is about, or else the cluster.
    pub fn subject(&self) -> &str {
        self.peer.as_deref().or(self.broker.as_deref()).unwrap_or("the cluster")
    }
}

fn shortened(mut text: String) -> String {
    if text.len() > TEXT_BYTES_MAX {
        text.truncate(text.floor_char_boundary(TEXT_BYTES_MAX - 3));
        text.push_str("...");
    }
    text
}
