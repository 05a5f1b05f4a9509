//! Line charts as SVG, and the HTML page that holds them. The console, the benchmark's report and `perf/plots.rs`
//! all draw with this module. A page loads nothing else and runs no script.

mod axis;
mod chart;

pub use axis::Axis;
pub(crate) use axis::number;
#[cfg(feature = "testing")]
pub use chart::{COLOURS, Canvas, FONT};
pub use chart::{Chart, Series};
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// Wraps `body` in a whole document with the stylesheet, whose comments describe its classes. `head` is added to the
/// document's head.
pub(crate) fn page(title: &str, head: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                // Without an icon, the browser asks for /favicon.ico.
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
                (head)
            }
            body { main { (body) } }
        }
    };
    page.into_string()
}
