mod consumer;
mod property;
mod steps;
