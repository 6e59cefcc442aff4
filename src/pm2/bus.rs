//! The daemon's event bus, which carries every worker's output.

use serde::Deserialize;
use tokio::io::BufReader;
use tokio::net::UnixStream;

use super::frame;
use crate::home::Home;

#[derive(Deserialize)]
struct Output {
    process: Source,
    data: String,
}

#[derive(Deserialize)]
struct Source {
    pm_id: u64,
}

/// Connects, and returns the loop that hands each piece of output to `take`, with its worker's id.
pub async fn follow_output<F: FnMut(u64, &str)>(
    home: &Home,
    mut take: F,
) -> impl Future<Output = ()> + use<F> {
    let connected = UnixStream::connect(home.daemon_bus()).await;
    async move {
        let Ok(mut bus) = connected.map(BufReader::new) else {
            return;
        };
        while let Ok(parts) = frame::read(&mut bus).await {
            if let [event, body] = parts.as_slice()
                && event.starts_with(b"s:log:")
                && let Ok(output) =
                    serde_json::from_slice::<Output>(body.get(2..).unwrap_or_default())
            {
                take(output.process.pm_id, &output.data);
            }
        }
    }
}
