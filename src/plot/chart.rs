//! Draws a line chart and its legend.

use maud::{Markup, PreEscaped, html};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::axis::{Axis, FittedAxis};

/// The colours of the series, which are distinct on a light and on a dark page. Further series reuse them, dashed.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0x2B, 0x7B, 0xD6),
    RGBColor(0xE0, 0x66, 0x1B),
    RGBColor(0x1A, 0x9E, 0x77),
    RGBColor(0xC8, 0x4F, 0xA8),
    RGBColor(0xB8, 0x96, 0x0C),
    RGBColor(0x7D, 0x63, 0xE0),
    RGBColor(0x2A, 0xB0, 0xC8),
    RGBColor(0x8C, 0x7A, 0x6B),
];
/// The colour of text and axes.
const INK: RGBColor = RGBColor(0x80, 0x86, 0x90);
/// The family and size of all text.
pub const FONT: (&str, u32) = ("sans-serif", 16);
/// A series of no more points than this gets a dot on each.
const DOTTED_POINTS_MAX: usize = 16;
/// The legend is laid out with no font metrics, so this is a generous width for one Latin character.
const CHARACTER_PIXELS: u32 = 8;
/// The room for the sample of a line before its label in the legend.
const KEY_PIXELS: u32 = 30;
const ROW_PIXELS: u32 = 20;
const MARGIN_PIXELS: u32 = 12;

/// An SVG drawing, or a part of one.
pub type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The axes and the size of a line chart. One chart can draw any number of sets of series.
pub struct Chart<'a> {
    pub x: Axis<'a>,
    pub y: Axis<'a>,
    /// Width and height in pixels, without the legend below. The stylesheet shrinks the chart to fit the page.
    pub size: (u32, u32),
}

/// One line of a chart.
pub struct Series {
    /// May be any text. The legend cuts a label that is longer than a row, and leaves out an empty one.
    pub label: String,
    /// `(x, y)`, in the order to join them. Points that the axes cannot show are left out.
    pub points: Vec<(f64, f64)>,
}

/// A label, and its place in the legend.
struct LegendEntry {
    text: String,
    left: u32,
    row: u32,
}

impl Chart<'_> {
    /// Returns an `<svg>` element, with all text escaped.
    fn svg(&self, series: &[Series]) -> String {
        let rows = legend(series, self.size.0).last().map_or(0, |entry| entry.row + 1);
        let mut svg = String::new();
        let size = (self.size.0, self.size.1 + rows * ROW_PIXELS);
        self.draw(&SVGBackend::with_string(&mut svg, size).into_drawing_area(), series)
            .expect("drawing into a String cannot fail");
        svg
    }

    /// Returns the chart under a caption, for a page.
    pub(crate) fn figure(&self, caption: &str, series: &[Series]) -> Markup {
        html! { figure { figcaption { (caption) } (PreEscaped(self.svg(series))) } }
    }

    /// Draws the chart at the top of `area`, and the legend below it.
    pub fn draw(&self, area: &Canvas, series: &[Series]) -> anyhow::Result<()> {
        // The arithmetic of the ticks would overflow on values of extreme size.
        let can_show = |&(x, y): &(f64, f64)| {
            [self.x.scale.position(x), self.y.scale.position(y)].iter().all(|at| at.is_finite())
                && [x, y].iter().all(|value| *value == 0.0 || (1e-30..1e30).contains(&value.abs()))
        };
        let lines: Vec<Vec<_>> =
            series.iter().map(|series| series.points.iter().copied().filter(can_show).collect()).collect();
        let font = FONT.into_font().color(&INK);
        let (above, below) = area.split_vertically(self.size.1);
        let mut chart = ChartBuilder::on(&above)
            .margin(MARGIN_PIXELS)
            .margin_right(36)
            .x_label_area_size(44)
            .y_label_area_size(84)
            .build_cartesian_2d(
                FittedAxis::fit(self.x.scale, lines.iter().flatten().map(|point| point.0)),
                FittedAxis::fit(self.y.scale, lines.iter().flatten().map(|point| point.1)),
            )?;
        chart
            .configure_mesh()
            .x_desc(self.x.title)
            .y_desc(self.y.title)
            .label_style(font.clone())
            .axis_style(INK)
            .bold_line_style(INK.mix(0.25))
            .draw()?;
        for (index, (points, entry)) in lines.into_iter().zip(legend(series, self.size.0)).enumerate() {
            let colour = COLOURS[index % COLOURS.len()];
            let stroke = colour.stroke_width(2);
            if points.len() <= DOTTED_POINTS_MAX {
                chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.filled())))?;
            }
            let (left, top) = (entry.left as i32, (entry.row * ROW_PIXELS) as i32);
            let key = [(left, top + 7), (left + KEY_PIXELS as i32 - 6, top + 7)];
            let key = if entry.text.is_empty() { &[] } else { &key[..] };
            if index < COLOURS.len() {
                chart.draw_series(LineSeries::new(points, stroke))?;
                below.draw(&PathElement::new(key, stroke))?;
            } else {
                chart.draw_series(DashedLineSeries::new(points, 6, 3, stroke))?;
                below.draw(&plotters::element::DashedPathElement::new(key.to_vec(), 6, 3, stroke))?;
            }
            below.draw_text(&entry.text, &font, (left + KEY_PIXELS as i32, top + 2))?;
        }
        Ok(())
    }
}

/// Lays the labels out in rows, with one entry for each series.
fn legend(series: &[Series], width: u32) -> Vec<LegendEntry> {
    // East Asian scripts, which begin at U+1100, are twice as wide.
    let pixels = |character: char| CHARACTER_PIXELS * if character < '\u{1100}' { 1 } else { 2 };
    let room = width.saturating_sub(2 * MARGIN_PIXELS + KEY_PIXELS);
    let mut left = MARGIN_PIXELS;
    let mut row = 0;
    let mut entries = Vec::new();
    for Series { label, .. } in series {
        let mut text = String::new();
        let mut used = 0;
        for character in label.chars() {
            used += pixels(character);
            if used > room {
                text.push('…');
                break;
            }
            text.push(if character.is_control() { ' ' } else { character });
        }
        if left > MARGIN_PIXELS && left + KEY_PIXELS + used > width {
            left = MARGIN_PIXELS;
            row += 1;
        }
        entries.push(LegendEntry { text, left, row });
        left += if used == 0 { 0 } else { KEY_PIXELS + used + MARGIN_PIXELS };
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plot::axis::Scale;

    const CHART: Chart<'_> = Chart {
        x: Axis { title: "a<b", scale: Scale::Percentile },
        y: Axis { title: "ms", scale: Scale::Log },
        size: (600, 300),
    };

    #[test]
    fn text_is_escaped_and_points_with_no_place_are_left_out() {
        let points = vec![(0.0, 1.0), (50.0, 0.0), (90.0, f64::NAN), (99.0, 20.0), (100.0, 30.0)];
        let svg = CHART.svg(&[Series { label: "</svg><script>".into(), points }]);
        assert!(svg.contains("&lt;/svg&gt;&lt;script&gt;") && svg.contains("a&lt;b"), "{svg}");
        assert_eq!((svg.matches("<circle").count(), svg.matches("</svg>").count()), (2, 1));
    }

    #[test]
    fn a_chart_of_nothing_still_has_its_axes() {
        assert!(CHART.svg(&[]).contains("99%"));
    }
}
