mod property;
mod retries;
mod timers;
mod transactions;
