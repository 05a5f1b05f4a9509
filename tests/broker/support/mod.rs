pub mod history;
pub mod link;
pub mod process;
pub mod simulation;
