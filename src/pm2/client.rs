//! One connection to the daemon. Calls are pipelined, and each has a deadline because PM2 sets none.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

use super::{App, Launch, frame, listing};
use crate::home::Home;
use crate::text::excerpt;
use crate::time::{seconds, spoken};

const LIST_TIMEOUT: Duration = seconds(10);
/// On top of the app's own `kill_timeout` or `listen_timeout`.
const CHANGE_TIMEOUT: Duration = seconds(30);

#[derive(Debug, thiserror::Error)]
#[error("PM2 could not {attempt}: {cause}")]
pub struct Pm2Error {
    attempt: &'static str,
    cause: String,
}

type Waiting = Rc<RefCell<HashMap<Vec<u8>, oneshot::Sender<Vec<u8>>>>>;

pub struct Pm2 {
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    waiting: Waiting,
    calls: Cell<u64>,
    pub daemon_pid: u32,
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow, default)]
    args: Vec<&'a RawValue>,
    error: Option<Value>,
}

impl Pm2 {
    /// Must run inside a `LocalSet`.
    pub async fn connect(home: &Home) -> Result<Self, Pm2Error> {
        let path = home.daemon_socket();
        let stream = UnixStream::connect(&path).await.map_err(|error| Pm2Error {
            attempt: "be reached",
            cause: format!("{}: {error}", path.display()),
        })?;
        let daemon_pid = stream
            .peer_cred()
            .ok()
            .and_then(|peer| peer.pid())
            .unwrap_or_default() as u32;
        let (reader, mut writer) = stream.into_split();
        let (outgoing, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
        let waiting = Waiting::default();

        // One writer, so that a cancelled call never leaves half a frame on the socket.
        let replies = waiting.clone();
        tokio::task::spawn_local(async move {
            let send = async {
                while let Some(bytes) = queue.recv().await
                    && writer.write_all(&bytes).await.is_ok()
                {}
            };
            let receive = async {
                let mut reader = BufReader::new(reader);
                while let Ok(parts) = frame::read(&mut reader).await {
                    if let Ok([body, id]) = <[Vec<u8>; 2]>::try_from(parts)
                        && let Some(caller) = replies.borrow_mut().remove(&id)
                    {
                        caller.send(body).ok();
                    }
                }
            };
            tokio::select! { () = send => {}, () = receive => {} }
            replies.borrow_mut().clear();
        });
        Ok(Pm2 {
            outgoing,
            waiting,
            calls: Cell::new(0),
            daemon_pid,
        })
    }

    /// Ends when the daemon has gone.
    pub async fn closed(&self) {
        self.outgoing.closed().await;
    }

    /// Apps and modules, each with its workers.
    pub async fn list(&self) -> Result<Vec<App>, Pm2Error> {
        self.call(
            "list its processes",
            "getMonitorData",
            json!({}),
            LIST_TIMEOUT,
            listing::apps,
        )
        .await
    }

    /// Kept apart from [`Self::list`], so that secrets are read only when a task needs them.
    pub async fn launch_of(&self, app: &str) -> Result<Option<Launch>, Pm2Error> {
        self.call(
            "list its processes",
            "getMonitorData",
            json!({}),
            LIST_TIMEOUT,
            |json| listing::launch(json, app),
        )
        .await
    }

    pub async fn duplicate(&self, id: u64, patience: Duration) -> Result<(), Pm2Error> {
        self.change("add a worker", "duplicateProcessId", id, patience)
            .await
    }

    pub async fn delete(&self, id: u64, patience: Duration) -> Result<(), Pm2Error> {
        self.change("remove a worker", "deleteProcessId", id, patience)
            .await
    }

    pub async fn stop(&self, id: u64, patience: Duration) -> Result<(), Pm2Error> {
        self.change("stop a worker", "stopProcessId", id, patience)
            .await
    }

    pub async fn start(&self, id: u64, patience: Duration) -> Result<(), Pm2Error> {
        self.change("start a worker", "startProcessId", id, patience)
            .await
    }

    async fn change(
        &self,
        attempt: &'static str,
        method: &str,
        id: u64,
        patience: Duration,
    ) -> Result<(), Pm2Error> {
        self.call(
            attempt,
            method,
            id.into(),
            patience + CHANGE_TIMEOUT,
            |_| Ok(()),
        )
        .await
    }

    /// Sends exactly one argument: the daemon appends its callback unchecked, and restarts itself on an exception.
    async fn call<T>(
        &self,
        attempt: &'static str,
        method: &str,
        argument: Value,
        timeout: Duration,
        read: impl FnOnce(&str) -> serde_json::Result<T>,
    ) -> Result<T, Pm2Error> {
        let failed = |cause: String| Pm2Error { attempt, cause };
        let id = format!("s:{}", self.calls.replace(self.calls.get() + 1)).into_bytes();
        let request = format!(
            "j:{}",
            json!({ "type": "call", "method": method, "args": [argument] })
        );
        let (caller, reply) = oneshot::channel();
        if self
            .outgoing
            .send(frame::encode(&[request.as_bytes(), &id]))
            .is_ok()
        {
            self.waiting
                .borrow_mut()
                .retain(|_, caller| !caller.is_closed());
            self.waiting.borrow_mut().insert(id, caller);
        } else {
            drop(caller);
        }
        let body = tokio::time::timeout(timeout, reply)
            .await
            .map_err(|_| failed(format!("no answer within {}", spoken(timeout))))?
            .map_err(|_| failed("the daemon has gone".into()))?;

        // A parser's own message could quote an app's environment.
        let unreadable = |error: serde_json::Error| {
            failed(format!("unreadable reply at column {}", error.column()))
        };
        let reply: Reply =
            serde_json::from_slice(body.get(2..).unwrap_or_default()).map_err(unreadable)?;
        match reply.error {
            Some(error) => Err(failed(excerpt(error.as_str().unwrap_or("refused"), 200))),
            None => {
                read(reply.args.first().map_or("null", |result| result.get())).map_err(unreadable)
            }
        }
    }
}
