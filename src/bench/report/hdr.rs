//! Writes HdrHistogram's two text formats. Their readable columns are in milliseconds.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;

use crate::bench::histogram::{DIGITS, Histogram};
use crate::bench::outcome::Interval;

const NS_IN_MS: f64 = 1e6;
/// Rows for each halving of the distance to 100%, as other writers of the format have.
const ROWS_PER_HALF: u32 = 5;

/// Writes the interval log, `.hlog`.
pub fn write_log(out: &mut impl Write, started_ms: i64, intervals: &[Interval]) -> io::Result<()> {
    let start = UNIX_EPOCH + Duration::from_millis(started_ms as u64);
    let mut serializer = V2DeflateSerializer::new();
    IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .with_start_time(start)
        .with_base_time(start)
        .begin_log_with(out, &mut serializer)?;
    writeln!(out, r#""StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram""#)?;
    let mut log = IntervalLogWriterBuilder::new()
        .with_max_value_divisor(NS_IN_MS)
        .begin_log_with(out, &mut serializer)?;
    for Interval { start, length, latencies, .. } in intervals {
        log.write_histogram(&latencies.unpack(), *start, *length, None).map_err(io::Error::other)?;
    }
    Ok(())
}

/// Writes the distribution of percentiles, `.hgrm`.
pub fn write_percentiles(out: &mut impl Write, histogram: &Histogram) -> io::Result<()> {
    writeln!(out, "{:>12} {:>14} {:>10} {:>14}\n", "Value", "Percentile", "TotalCount", "1/(1-Percentile)")?;
    let mut count = 0;
    for row in histogram.iter_quantiles(ROWS_PER_HALF) {
        count += row.count_since_last_iteration();
        let (ms, quantile) = (row.value_iterated_to() as f64 / NS_IN_MS, row.quantile_iterated_to());
        write!(out, "{ms:12.3} {quantile:2.12} {count:10}")?;
        if quantile < 1.0 {
            write!(out, " {:14.2}", 1.0 / (1.0 - quantile))?;
        }
        writeln!(out)?;
    }
    let [mean, deviation, max] =
        [histogram.mean(), histogram.stdev(), histogram.max() as f64].map(|ns| ns / NS_IN_MS);
    let sub_buckets = (2 * 10u32.pow(DIGITS.into())).next_power_of_two();
    writeln!(out, "#[Mean    = {mean:12.3}, StdDeviation   = {deviation:12.3}]")?;
    writeln!(out, "#[Max     = {max:12.3}, Total count    = {:12}]", histogram.len())?;
    writeln!(out, "#[Buckets = {:12}, SubBuckets     = {sub_buckets:12}]", histogram.buckets())
}
