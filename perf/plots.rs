//! Draws the plots that `perf/run` publishes, with the same code as the charts of the console and of `kerolox bench`.
//!
//! Standard input holds a JSON object that maps the path of each SVG file to its [`Plot`].
//! `perf/harness/report/plots.py` writes that object and runs this program.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use kerolox::internals::plot::{Axis, COLOURS, Canvas, Chart, FONT, Series};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use serde::Deserialize;

const WIDTH_PIXELS: u32 = 1000;
const LEGEND_PIXELS: u32 = 36;
const BAR_PIXELS: u32 = 26;
/// A longer bar is cut off here, so that the bars near the target can be told apart.
const BAR_LENGTH_MAX: f64 = 3.0;

/// The contents of one file.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Plot {
    Bars(Vec<Bar>),
    /// Line charts of `height` pixels each, in a grid that is filled row by row.
    Panels {
        columns: usize,
        height: u32,
        panels: Vec<Panel>,
    },
}

/// How one measurement compares with its target.
#[derive(Deserialize)]
struct Bar {
    label: String,
    /// The target is 1, and more is better. `None` stands for infinity, which JSON lacks.
    attained: Option<f64>,
    is_met: bool,
}

/// One line chart.
#[derive(Deserialize)]
struct Panel {
    x: (Scale, String),
    y: (Scale, String),
    /// The points of each line, after its label.
    lines: Vec<(String, Vec<(f64, f64)>)>,
}

/// Names a constructor of [`Axis`].
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Scale {
    Linear,
    Log,
    Percentile,
}

fn main() -> anyhow::Result<()> {
    let plots: BTreeMap<PathBuf, Plot> = serde_json::from_reader(std::io::stdin().lock())?;
    for (path, plot) in plots {
        let drawn = match plot {
            Plot::Bars(bars) => draw_bars(&path, &bars),
            Plot::Panels { columns, height, panels } => draw_panels(&path, columns, height, panels),
        };
        drawn.with_context(|| format!("cannot draw {}", path.display()))?;
    }
    Ok(())
}

/// The background is white, because a file cannot know the colour of the page that shows it.
fn create(path: &Path, height: u32) -> anyhow::Result<Canvas<'_>> {
    let canvas = SVGBackend::new(path, (WIDTH_PIXELS, height)).into_drawing_area();
    canvas.fill(&WHITE)?;
    Ok(canvas)
}

fn draw_panels(path: &Path, columns: usize, height: u32, panels: Vec<Panel>) -> anyhow::Result<()> {
    let rows = panels.len().div_ceil(columns);
    let canvas = create(path, rows as u32 * (height + LEGEND_PIXELS))?;
    for (area, Panel { x, y, lines }) in canvas.split_evenly((rows, columns)).iter().zip(panels) {
        let series: Vec<_> = lines.into_iter().map(|(label, points)| Series { label, points }).collect();
        Chart { x: axis(&x), y: axis(&y), size: (area.dim_in_pixel().0, height) }.draw(area, &series)?;
    }
    Ok(canvas.present()?)
}

fn axis((scale, title): &(Scale, String)) -> Axis<'_> {
    match scale {
        Scale::Linear => Axis::linear(title),
        Scale::Log => Axis::log(title),
        Scale::Percentile => Axis::percentile(title),
    }
}

fn draw_bars(path: &Path, bars: &[Bar]) -> anyhow::Result<()> {
    let canvas = create(path, bars.len() as u32 * BAR_PIXELS + 68)?;
    let (text, rows) = (FONT.into_font().color(&BLACK), bars.len() as f64);
    // The y axis counts rows downwards.
    let mut chart = ChartBuilder::on(&canvas)
        .margin(12)
        .margin_left(330)
        .x_label_area_size(44)
        .build_cartesian_2d(0.0..BAR_LENGTH_MAX + 0.45, rows..0.0)?;
    chart
        .configure_mesh()
        .disable_mesh()
        .x_desc(format!("The target is 1, more is better, and bars end at {BAR_LENGTH_MAX}"))
        .label_style(text.clone())
        .draw()?;
    for (row, bar) in bars.iter().enumerate() {
        let middle = row as f64 + 0.5;
        let length = bar.attained.unwrap_or(f64::INFINITY).min(BAR_LENGTH_MAX);
        let (colour, outcome) = if bar.is_met { (COLOURS[0], "") } else { (COLOURS[1], ", missed") };
        chart
            .draw_series([Rectangle::new([(0.0, middle - 0.4), (length, middle + 0.4)], colour.filled())])?;

        let (left, y) = chart.backend_coord(&(0.0, middle));
        canvas.draw_text(&bar.label, &text.pos(Pos::new(HPos::Right, VPos::Center)), (left - 8, y))?;
        // The figure stands clear of the target's line.
        let (right, _) = chart.backend_coord(&(length.max(1.0), middle));
        let figure = bar.attained.map_or("met".into(), |attained| format!("{attained:.2}{outcome}"));
        canvas.draw_text(&figure, &text.pos(Pos::new(HPos::Left, VPos::Center)), (right + 6, y))?;
    }
    chart.draw_series(DashedLineSeries::new([(1.0, 0.0), (1.0, rows)], 6, 3, BLACK.into()))?;
    Ok(canvas.present()?)
}
