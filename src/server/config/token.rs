//! The token that the status page and the metrics can ask for.

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac::{self, HMAC_SHA256, Key, Tag};

/// Holds a digest of the token. Digests are compared in constant time, so that not even the token's length shows.
pub struct Token(Key, Tag);

impl Token {
    pub fn new(token: &str) -> Token {
        let key = Key::new(HMAC_SHA256, b"token");
        let tag = hmac::sign(&key, token.as_bytes());
        Token(key, tag)
    }

    /// Whether a request has the token: as a bearer token, or for a browser as the password of any user.
    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        presented(headers)
            .is_some_and(|token| hmac::verify(&self.0, token.as_bytes(), self.1.as_ref()).is_ok())
    }
}

fn presented(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) =
        str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
        Some(pair.split_once(':')?.1.to_owned())
    } else {
        scheme.eq_ignore_ascii_case("bearer").then(|| value.trim().to_owned())
    }
}
