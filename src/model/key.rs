//! The secret with which an account signs its requests.

use std::fmt;

use hmac::{Hmac, KeyInit};
use sha1::Sha1;

/// A secret, ready for use. Each protocol decides which bytes of a request are signed with it.
#[derive(Clone)]
pub struct Key(pub Hmac<Sha1>);

impl Key {
    pub fn new(secret: &str) -> Key {
        Key(Hmac::new_from_slice(secret.as_bytes()).expect("an HMAC takes a key of any length"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}
