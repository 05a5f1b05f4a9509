//! A long table that can be searched by name, sorted by any column, and read a page at a time.

use maud::{Markup, html};

use super::visit::Query;
use super::widgets::{address, number};
use crate::model::Result;

const PAGE_ROWS: usize = 50;

/// One column. Its title is also its name in the page's address.
pub struct Column<T> {
    pub title: &'static str,
    pub is_number: bool,
    /// What the column is sorted by, largest first. The column of names has none.
    pub key: Option<fn(&T) -> u64>,
    pub cell: fn(&T) -> Markup,
}

/// The description of one such table.
pub struct Listing<'a, T> {
    /// The page that shows it, which is also the plural of what it lists.
    pub page: &'static str,
    pub name: fn(&T) -> &str,
    pub columns: &'a [Column<T>],
    pub first_sorted_by: usize,
    /// The label of a box to tick, whose parameter is `all`.
    pub show_all: Option<&'static str>,
}

impl<T> Listing<'_, T> {
    pub fn draw(&self, mut rows: Vec<&T>, query: &Query) -> Result<Markup> {
        let (search, all) = (query.text("search"), query.text("all"));
        let wanted = search.to_ascii_lowercase();
        rows.retain(|row| wanted.is_empty() || (self.name)(row).to_ascii_lowercase().contains(&wanted));

        let sorted_by = self.columns.iter().find(|column| column.title == query.text("sort"));
        let sorted_by = sorted_by.unwrap_or(&self.columns[self.first_sorted_by]);
        let key = |row: &T| sorted_by.key.map_or(0, |key| key(row));
        rows.sort_by_cached_key(|&row| (u64::MAX - key(row), (self.name)(row)));
        let reversed = query.text("reversed");
        if !reversed.is_empty() {
            rows.reverse();
        }

        let pages = rows.len().div_ceil(PAGE_ROWS).max(1);
        let page = query.number("page")?.unwrap_or(1).clamp(1, pages);
        let link = |sort: &str, reversed: &str, page: &str| {
            address(
                self.page,
                &[("search", search), ("all", all), ("sort", sort), ("reversed", reversed), ("page", page)],
            )
        };
        let title = |column: &Column<T>| {
            let is_sorted = column.title == sorted_by.title;
            let is_ascending = column.key.is_none() == reversed.is_empty();
            let order = is_sorted.then_some(if is_ascending { "ascending" } else { "descending" });
            let link = link(column.title, if is_sorted && reversed.is_empty() { "on" } else { "" }, "");
            html! { th.number[column.is_number] aria-sort=[order] { a href=(link) { (column.title) } } }
        };
        let turn = |label, to: usize| html! { a href=(link(sorted_by.title, reversed, &to.to_string())) { (label) } };
        Ok(html! {
            form action=(self.page) {
                input type="search" name="search" value=(search) placeholder="Part of a name" aria-label="Part of a name";
                input type="hidden" name="sort" value=(sorted_by.title);
                @if let Some(text) = self.show_all {
                    label.tick { input type="checkbox" name="all" checked[!all.is_empty()]; (text) }
                }
                button { "Search" }
            }
            @if rows.is_empty() {
                p #empty { "There are no " (self.page) @if !search.is_empty() { " with that in their name" } "." }
            } @else {
                div.card {
                    table id=(self.page) {
                        tr { @for column in self.columns { (title(column)) } }
                        @for row in rows.iter().skip((page - 1) * PAGE_ROWS).take(PAGE_ROWS) {
                            tr {
                                @for it in self.columns {
                                    td.number[it.is_number].text[it.key.is_none()] { ((it.cell)(row)) }
                                }
                            }
                        }
                    }
                }
                p.pages {
                    span.muted { (number(rows.len())) " in all. Page " (number(page)) " of " (number(pages)) "." }
                    @if page > 1 { (turn("First", 1)) (turn("Previous", page - 1)) }
                    @if page < pages { (turn("Next", page + 1)) (turn("Last", pages)) }
                }
            }
        })
    }
}
