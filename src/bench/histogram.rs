//! Histograms of latency, and their encodings.

use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer, V2Serializer};

/// Of nanoseconds, which is the unit that HdrHistogram's tools assume.
pub type Histogram = hdrhistogram::Histogram<u64>;

pub const DIGITS: u8 = 3;
const LATENCY_MAX: Duration = Duration::from_secs(86_400);

/// Takes about 230 KiB, whatever is recorded.
pub fn new() -> Histogram {
    Histogram::new_with_bounds(512, LATENCY_MAX.as_nanos() as u64, DIGITS).expect("valid bounds")
}

pub fn record(histogram: &mut Histogram, latency: Duration, count: u64) {
    histogram.saturating_record_n(latency.as_nanos() as u64, count);
}

/// A few KiB, and quick enough to make while measuring.
#[derive(Debug)]
pub struct Packed(Vec<u8>);

impl Packed {
    pub fn new(histogram: &Histogram) -> Packed {
        let mut bytes = Vec::new();
        V2Serializer::new().serialize(histogram, &mut bytes).expect("a Vec takes any histogram");
        Packed(bytes)
    }

    pub fn unpack(&self) -> Histogram {
        Deserializer::new().deserialize(&mut &self.0[..]).expect("what we packed unpacks")
    }
}

/// The form that a line of HdrHistogram's log has: compressed, in base64.
pub fn encode(histogram: &Histogram) -> String {
    let mut bytes = Vec::new();
    V2DeflateSerializer::new().serialize(histogram, &mut bytes).expect("a Vec takes any histogram");
    BASE64_STANDARD.encode(bytes)
}

/// The sum of histograms that [`encode`] made.
pub fn sum<'a>(encoded: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Histogram> {
    let mut total = new();
    for text in encoded {
        let bytes = BASE64_STANDARD.decode(text).ok();
        let part = bytes.and_then(|bytes| Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).ok());
        part.and_then(|part| total.add(part).ok()).context("a histogram is damaged")?;
    }
    Ok(total)
}
