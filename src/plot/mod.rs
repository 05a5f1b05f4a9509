//! Charts as inline SVG, and the page that holds them. A page loads nothing else, and runs no script.

mod axis;
mod chart;

pub use axis::{Axis, Scale, number};
pub use chart::{Chart, Series};
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// For light and dark screens. Its classes are described in it.
pub const STYLE: &str = include_str!("style.css");

/// A whole document. `head` is added to its head.
pub fn page(title: &str, head: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'; img-src data:";
                // Or the browser asks for /favicon.ico.
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(STYLE)) }
                (head)
            }
            body { main { (body) } }
        }
    };
    page.into_string()
}
