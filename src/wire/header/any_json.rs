//! Reads a JSON header of any shape with `serde`, into the header's own buffers. It takes what `fast_json` does not.

use std::fmt::{self, Write};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::{FIELDS_MAX, Fields, Header, Language};

/// A key of the header's JSON object.
#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum Key {
    Code,
    Language,
    Version,
    Opaque,
    Flag,
    Remark,
    ExtFields,
    #[serde(other)]
    Other,
}

/// Fills a [`Header`] from its JSON object.
pub struct JsonHeader<'a>(pub &'a mut Header);

impl<'de> Visitor<'de> for JsonHeader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let header = self.0;
        let mut code = None;
        while let Some(key) = map.next_key()? {
            match key {
                Key::Code => code = Some(map.next_value()?),
                Key::Version => header.version = map.next_value()?,
                Key::Opaque => header.opaque = map.next_value()?,
                Key::Flag => header.flag = map.next_value()?,
                Key::Remark => drop(map.next_value_seed(Scalar(&mut header.remark))?),
                Key::ExtFields => map.next_value_seed(JsonFields(&mut header.fields))?,
                Key::Language => {
                    let start = header.remark.len();
                    map.next_value_seed(Scalar(&mut header.remark))?;
                    header.language = Language::named(&header.remark.as_bytes()[start..]);
                    header.remark.truncate(start);
                }
                Key::Other => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        header.code = code.ok_or_else(|| de::Error::missing_field("code"))?;
        Ok(())
    }
}

/// Fills [`Fields`] from the `extFields` object.
struct JsonFields<'a>(&'a mut Fields);

impl<'de> DeserializeSeed<'de> for JsonFields<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonFields<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("extFields as an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let fields = self.0;
        loop {
            let start = fields.text.len();
            if map.next_key_seed(Scalar(&mut fields.text))?.is_none() {
                return Ok(());
            }
            let key_end = fields.text.len();
            if !map.next_value_seed(Scalar(&mut fields.text))? {
                fields.text.truncate(start);
            } else if fields.push(start..key_end, key_end..fields.text.len()).is_none() {
                return Err(de::Error::custom(format_args!("over {FIELDS_MAX} fields")));
            }
        }
    }
}

/// Appends a value as text, and tells whether there was one. C++ clients send bare numbers.
pub struct Scalar<'a>(pub &'a mut String);

impl Scalar<'_> {
    fn print<E: de::Error>(self, value: impl fmt::Display) -> Result<bool, E> {
        write!(self.0, "{value}").map(|()| true).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Scalar<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<bool, D::Error> {
        json.deserialize_any(self)
    }
}

impl Visitor<'_> for Scalar<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string, number or boolean")
    }

    fn visit_str<E>(self, value: &str) -> Result<bool, E> {
        self.0.push_str(value);
        Ok(true)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<bool, E> {
        self.print(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<bool, E> {
        self.print(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<bool, E> {
        self.print(value)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<bool, E> {
        self.print(value)
    }

    fn visit_unit<E>(self) -> Result<bool, E> {
        Ok(false)
    }
}
