//! The name server's key-value table (100 to 102), which `mqadmin` writes to for topics that it calls ordered.
//!
//! Nothing reads it but tools, so it is kept in memory only.

use std::collections::BTreeMap;

use crate::wire::code::{request, response};
use crate::wire::header::Fields;
use crate::wire::{Refusal, excerpt};

const BYTES_MAX: usize = 1 << 20;
const ENTRY_BYTES: usize = 128;

#[derive(Default)]
pub struct Values {
    /// By namespace and key.
    table: BTreeMap<(String, String), String>,
    bytes: usize,
}

impl Values {
    /// Returns the value, to a request for one.
    pub fn handle(&mut self, code: i32, fields: &Fields) -> Result<Option<String>, Refusal> {
        let key = (fields.field("namespace").text()?.to_owned(), fields.field("key").text()?.to_owned());
        let weight = |value: &str| ENTRY_BYTES + key.0.len() + key.1.len() + value.len();
        let others = self.bytes - self.table.get(&key).map_or(0, |old| weight(old));
        match code {
            request::GET_VALUE => {
                let missing = || {
                    Refusal::new(
                        response::QUERY_NOT_FOUND,
                        format!("the key {} has no value", excerpt(&key.1)),
                    )
                };
                return self.table.get(&key).cloned().ok_or_else(missing).map(Some);
            }
            request::PUT_VALUE => {
                let value = fields.field("value").text()?;
                if others + weight(value) > BYTES_MAX {
                    return Err(Refusal::system(format!(
                        "keys and values are limited to {BYTES_MAX} bytes in all"
                    )));
                }
                self.bytes = others + weight(value);
                self.table.insert(key, value.to_owned());
            }
            _ => {
                self.bytes = others;
                self.table.remove(&key);
            }
        }
        Ok(None)
    }
}
