//! The PM2 daemon's socket protocol, and typed calls over it.

mod app;
mod bus;
mod client;
mod entry;
mod frame;
mod identity;
mod template;

pub use app::{App, Code, Worker, WorkerState};
pub use bus::follow_output;
pub use client::{Defaults, Pm2, Pm2Error};
pub use identity::AppKey;
pub use template::{NewWorker, Purpose, is_pm2s_own};
