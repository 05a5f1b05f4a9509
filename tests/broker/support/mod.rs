pub mod history;
pub mod link;
pub mod load;
pub mod process;
pub mod simulation;
