//! The token that the console and the metrics can ask for.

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

/// The user and the password that a browser has sent.
pub fn basic_credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(authorization(headers, "basic")?).ok()?).ok()?;
    pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

fn presented(headers: &HeaderMap) -> Option<String> {
    let bearer = authorization(headers, "bearer").map(str::to_owned);
    bearer.or_else(|| Some(basic_credentials(headers)?.1))
}

fn authorization<'a>(headers: &'a HeaderMap, wanted_scheme: &str) -> Option<&'a str> {
    let (scheme, value) =
        str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case(wanted_scheme).then(|| value.trim())
}
