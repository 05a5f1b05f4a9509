//! Histograms of latency, and their encodings.

use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer, V2Serializer};

/// Latencies in nanoseconds, which is the unit that HdrHistogram's tools assume.
pub type Histogram = hdrhistogram::Histogram<u64>;

/// The significant decimal digits of a recorded value.
pub const DIGITS: u8 = 3;
const DAMAGED: &str = "a histogram is damaged";
const LATENCY_MAX: Duration = Duration::from_secs(86_400);

/// Returns an empty histogram. It takes about 230 KiB, whatever is recorded.
pub fn new() -> Histogram {
    Histogram::new_with_bounds(512, LATENCY_MAX.as_nanos() as u64, DIGITS).expect("valid bounds")
}

pub fn record(histogram: &mut Histogram, latency: Duration, count: u64) {
    histogram.saturating_record_n(latency.as_nanos() as u64, count);
}

/// A histogram serialised into a few KiB. Packing is quick enough to do while measuring.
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

/// Compresses a histogram and encodes it in base64, as in a line of HdrHistogram's log.
pub fn encode(histogram: &Histogram) -> String {
    let mut bytes = Vec::new();
    V2DeflateSerializer::new().serialize(histogram, &mut bytes).expect("a Vec takes any histogram");
    BASE64_STANDARD.encode(bytes)
}

/// Decodes and adds up histograms that [`encode`] made.
pub fn sum<'a>(encoded: impl IntoIterator<Item = &'a str>) -> Result<Histogram> {
    let mut total = new();
    for text in encoded {
        let bytes = BASE64_STANDARD.decode(text).ok().context(DAMAGED)?;
        let part: Histogram = Deserializer::new().deserialize(&mut &bytes[..]).ok().context(DAMAGED)?;
        total.add(part).ok().context(DAMAGED)?;
    }
    Ok(total)
}
