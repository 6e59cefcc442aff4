//! The PM2 daemon's socket protocol, and typed calls over it.

mod client;
mod frame;
mod listing;

pub use client::Pm2;
pub use listing::{App, Launch, Worker, WorkerState, is_pm2s_own};
