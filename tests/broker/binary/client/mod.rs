//! `kerolox::client`, through its public API alone.

mod broadcasting;
mod compressing;
mod consuming;
mod leasing;
mod outages;
mod proxied;
mod recalling;
mod requesting;
mod scopes;
mod sending;
mod site;
mod stock_broker;
mod whole_topics;
