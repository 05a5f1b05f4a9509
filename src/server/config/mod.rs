//! What the operator has asked for: the options, fitted to this machine, and the files that hold secrets.

pub mod options;
pub mod plan;
pub mod reload;
pub mod security;
pub mod token;
