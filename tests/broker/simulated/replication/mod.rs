mod cluster;
mod mending;
mod property;
mod steps;
