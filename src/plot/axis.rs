//! Where a value lies along an axis, and which values get a tick.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

/// The number of ticks that a linear axis aims for.
const TICKS: f64 = 6.0;

/// The title and the scale of one axis of a chart. Its range comes from the values that are drawn.
#[derive(Clone, Copy)]
pub struct Axis<'a> {
    /// Includes the unit.
    pub(super) title: &'a str,
    pub(super) scale: Scale,
}

impl<'a> Axis<'a> {
    pub fn linear(title: &'a str) -> Axis<'a> {
        Axis { title, scale: Scale::Linear }
    }

    pub fn log(title: &'a str) -> Axis<'a> {
        Axis { title, scale: Scale::Log }
    }

    pub fn percentile(title: &'a str) -> Axis<'a> {
        Axis { title, scale: Scale::Percentile }
    }
}

/// How values are spaced along an axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// The range always includes zero.
    Linear,
    /// Cannot show zero or less.
    Log,
    /// Runs from 0 to just under 100, with equal room for each further nine: 90, 99, 99.9.
    Percentile,
}

impl Scale {
    /// The distance of `value` along the axis. It is not finite if the scale cannot show the value.
    pub fn position(self, value: f64) -> f64 {
        match self {
            Scale::Linear => value,
            Scale::Log => value.log10(),
            Scale::Percentile => -(1.0 - value / 100.0).log10(),
        }
    }
}

/// A scale with ticks that span a chart's values, in the form that `plotters` draws. It has at least two ticks, and
/// ends at the outer ones.
pub(super) struct FittedAxis {
    scale: Scale,
    ticks: Vec<f64>,
}

impl FittedAxis {
    /// The scale must be able to show every value.
    pub fn fit(scale: Scale, values: impl Iterator<Item = f64>) -> FittedAxis {
        let values: Vec<f64> = values.collect();
        let low = values.iter().copied().reduce(f64::min).unwrap_or(1.0);
        let high = values.iter().copied().reduce(f64::max).unwrap_or(1.0);
        let ticks = match scale {
            Scale::Linear => linear_ticks(low.min(0.0), high.max(0.0)),
            Scale::Log => log_ticks(low, high),
            Scale::Percentile => {
                let nines = (scale.position(high) - 1e-6).ceil().max(2.0) as i32;
                [0.0, 50.0].into_iter().chain((1..=nines).map(|n| 100.0 - 10f64.powi(2 - n))).collect()
            }
        };
        FittedAxis { scale, ticks }
    }
}

fn linear_ticks(low: f64, high: f64) -> Vec<f64> {
    let high = if high - low < 1e-9 { low + 1.0 } else { high };
    let rough = high / TICKS - low / TICKS;
    let power = 10f64.powf(rough.log10().floor());
    let step = power * [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= rough).unwrap_or(10.0);
    ((low / step).floor() as i32..=(high / step).ceil() as i32).map(|n| f64::from(n) * step).collect()
}

fn log_ticks(low: f64, high: f64) -> Vec<f64> {
    let factors: &[f64] = if high / low > 500.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let powers = low.log10().floor() as i32 - 1..=high.log10().ceil() as i32 + 1;
    let all: Vec<f64> =
        powers.flat_map(|n| factors.iter().map(move |factor| factor * 10f64.powi(n))).collect();
    let first = all.iter().rposition(|&tick| tick <= low).unwrap_or(0);
    let last = all.iter().position(|&tick| tick >= high).unwrap_or(0);
    all[first..=last.max(first + 1)].to_vec()
}

impl Ranged for FittedAxis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let Range { start, end } = self.range();
        let [start, end, at] = [start, end, *value].map(|value| self.scale.position(value));
        from + ((at - start) / (end - start) * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.ticks[0]..self.ticks[self.ticks.len() - 1]
    }
}

impl ValueFormatter<f64> for FittedAxis {
    fn format_ext(&self, value: &f64) -> String {
        let text = number(*value, 9);
        let text = if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text };
        format!("{text}{}", if self.scale == Scale::Percentile { "%" } else { "" })
    }
}

/// Formats a number with commas between the thousands.
pub fn number(value: f64, decimals: usize) -> String {
    let mut text = format!("{value:.decimals$}");
    let first = usize::from(text.starts_with('-'));
    let mut at = text.find('.').unwrap_or(text.len());
    while at > first + 3 {
        at -= 3;
        text.insert(at, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: Scale, values: &[f64]) -> String {
        let axis = FittedAxis::fit(scale, values.iter().copied());
        axis.ticks.iter().map(|tick| axis.format_ext(tick)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ticks_are_round_and_take_in_every_value() {
        assert_eq!(labels(Scale::Linear, &[900.0, 7100.0]), "0 2,000 4,000 6,000 8,000");
        assert_eq!(labels(Scale::Linear, &[0.0]), "0 0.2 0.4 0.6 0.8 1");
        assert_eq!(labels(Scale::Log, &[0.3, 12.0]), "0.2 0.5 1 2 5 10 20");
        assert_eq!(labels(Scale::Log, &[0.3, 1001.0]), "0.1 1 10 100 1,000 10,000");
        assert_eq!(labels(Scale::Log, &[]), "1 2");
        assert_eq!(labels(Scale::Percentile, &[0.0, 99.99]), "0% 50% 90% 99% 99.9% 99.99%");
    }
}
