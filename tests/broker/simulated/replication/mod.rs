mod cluster;
mod property;
mod steps;
