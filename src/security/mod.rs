//! Access control: the accounts and their rights. A front end says which rights each of its requests needs.

mod checks;
mod file;
mod patterns;

use std::collections::HashMap;
use std::sync::Arc;

use patterns::Patterns;
use sha1::{Digest, Sha1};

use crate::model::{ErrorKind, Key, Name, RequestError, Result, excerpt, names};

/// The account with which the nodes of a cluster register with each other. No account in a file can have this name.
pub const PEER_ACCOUNT: &str = "kerolox:peer";

/// All accounts, from one reading of their file. A reload replaces it whole.
#[derive(Debug)]
pub struct Accounts {
    by_access_key: HashMap<Name, Arc<Account>>,
    /// Anyone may look routes up.
    pub has_public_routes: bool,
    pub reply_topic: String,
    /// This key is tried for an unknown access key, so that the time of a refusal does not tell which keys exist.
    decoy: Key,
}

/// One access key, with its secret and its rights. It never changes: a reload makes a new one.
#[derive(Debug)]
pub struct Account {
    pub name: Name,
    key: Key,
    /// Tells whether a reload has replaced the secret.
    secret_digest: [u8; 20],
    /// The names on which it has each right, indexed by [`Right`].
    topics: [Patterns; 3],
    groups: [Patterns; 3],
    cluster: Vec<ClusterRight>,
}

/// A right on a topic or a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Send,
    Consume,
    /// It includes the other two.
    Admin,
}

/// A right on the cluster as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterRight {
    Monitor,
    /// It includes monitoring.
    Admin,
    Register,
}

/// The account that a request came from. It travels with the request, for the checks that can be made only later, such
/// as on the topic of a stored message. `None` means that access control is off, and allows everything.
#[derive(Clone, Debug)]
pub struct Caller(pub Option<Arc<Account>>);

impl Accounts {
    /// Lets whoever has `secret` register as [`PEER_ACCOUNT`].
    pub fn add_peers(&mut self, secret: &str) {
        let peers = Account { cluster: vec![ClusterRight::Register], ..Account::new(PEER_ACCOUNT, secret) };
        self.by_access_key.insert(peers.name.clone(), Arc::new(peers));
    }

    pub fn get(&self, access_key: &str) -> Option<&Arc<Account>> {
        self.by_access_key.get(access_key)
    }

    /// The present version of an account from before a reload. `None` if it is gone or has another secret now.
    pub fn current(&self, earlier: &Account) -> Option<&Arc<Account>> {
        self.get(&earlier.name).filter(|account| account.secret_digest == earlier.secret_digest)
    }

    /// The account that has signed a request. The front end's `has_signed` tells whether a key made the signature.
    pub fn authenticate(
        &self,
        access_key: Option<&str>,
        has_signed: impl FnOnce(&Key) -> bool,
    ) -> Result<&Arc<Account>> {
        let Some(access_key) = access_key else {
            return Err(denial("the request is not signed: this server needs an access key and a secret"));
        };
        let account = self.get(access_key);
        let is_signed = has_signed(account.map_or(&self.decoy, |account| &account.key));
        match account {
            Some(account) if is_signed => Ok(account),
            _ => Err(denial("the access key or the secret is wrong")),
        }
    }
}

impl Account {
    /// An account with no rights.
    fn new(name: &str, secret: &str) -> Account {
        let (topics, groups, cluster) = Default::default();
        let secret_digest = Sha1::digest(secret).into();
        Account { name: name.into(), key: Key::new(secret), secret_digest, topics, groups, cluster }
    }

    /// Whether the account has a right on a topic. A group's consumers may also send to, and read, its retry and
    /// dead-letter topics.
    pub fn may(&self, right: Right, topic: &str) -> bool {
        let group = || {
            let prefixes = [names::RETRY_PREFIX, names::DEAD_LETTER_PREFIX];
            prefixes.into_iter().find_map(|prefix| topic.strip_prefix(prefix))
        };
        let on_group = if right == Right::Admin { right } else { Right::Consume };
        is_granted(&self.topics, right, topic)
            || group().is_some_and(|group| is_granted(&self.groups, on_group, group))
            || (right == Right::Send && topic == names::TRACE_TOPIC)
    }

    pub fn may_join(&self, group: &str) -> bool {
        is_granted(&self.groups, Right::Consume, group)
    }

    pub fn has(&self, right: ClusterRight) -> bool {
        self.cluster.contains(&right)
            || (right == ClusterRight::Monitor && self.cluster.contains(&ClusterRight::Admin))
    }

    #[cold]
    fn lacks(&self, right: &str, on: &str) -> RequestError {
        denial(format!("account {} lacks the right {right} on {on}", self.name))
    }

    #[cold]
    fn lacks_named(&self, right: Right, kind: &str, name: &str) -> RequestError {
        self.lacks(right.name(), &format!("{kind} {}", excerpt(name)))
    }
}

impl Right {
    fn name(self) -> &'static str {
        ["send", "consume", "admin"][self as usize]
    }
}

impl ClusterRight {
    fn name(self) -> &'static str {
        ["monitor", "admin", "register"][self as usize]
    }
}

impl Caller {
    /// Checks a held pull again, since the accounts may have been reloaded after the pull was admitted.
    pub fn check_still_reads(&self, accounts: &Accounts, topic: &str, group: &str) -> Result<()> {
        let Some(admitted) = &self.0 else { return Ok(()) };
        let account =
            accounts.current(admitted).ok_or_else(|| denial("the access key or the secret is wrong"))?;
        account.on_topic(Right::Consume, topic)?;
        if group == names::TOOLS_GROUP { Ok(()) } else { account.on_group(Right::Consume, group) }
    }

    /// `topic` is that of a stored message, so a refusal does not name it.
    pub fn check_message(&self, right: Right, topic: &[u8]) -> Result<()> {
        match &self.0 {
            Some(account) if !str::from_utf8(topic).is_ok_and(|topic| account.may(right, topic)) => {
                Err(account.lacks(right.name(), "the topic of that message"))
            }
            _ => Ok(()),
        }
    }
}

fn is_granted(rights: &[Patterns; 3], right: Right, name: &str) -> bool {
    rights[right as usize].matches(name) || rights[Right::Admin as usize].matches(name)
}

fn denial(remark: impl Into<String>) -> RequestError {
    ErrorKind::Denied.because(remark)
}
