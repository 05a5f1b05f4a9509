//! `kerolox::client`, through its public API alone.

mod consuming;
mod outages;
mod sending;
mod site;
