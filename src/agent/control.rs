//! Answers the `pm2-lifecycle` command, the `leader` library and `pm2 trigger`.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;
use std::{fs, io};

use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::Agent;
use super::tasks::AGE_FOR_DECIDING;
use crate::doctor::{self, Subject};
use crate::lifecycle::Cause;
use crate::protocol::{Reply, Request, TaskReport};
use crate::time::{millis, seconds};

const LONGEST_REQUEST: u64 = 16 << 10;
const REQUEST_PATIENCE: Duration = seconds(10);
const LEADER_PATIENCE: Duration = seconds(25);
const ACTIONS: [&str; 4] = ["status", "drain", "resume", "doctor"];

pub async fn serve_socket(agent: &'static Agent) {
    let path = agent.home.agent_socket();
    let listen = || {
        fs::remove_file(&path).ok();
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).map(|()| listener)
    };
    let explain = |error: io::Error| {
        format!(
            "could not listen on {} ({error}), so only pm2 trigger reaches the module",
            path.display()
        )
    };
    let Some(listener) = agent
        .problems
        .unless_failed("socket", listen().map_err(explain))
    else {
        return;
    };
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = spawn_local(converse(agent, stream)),
            Err(_) => sleep(millis(100)).await,
        }
    }
}

async fn converse(agent: &'static Agent, mut stream: UnixStream) {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut line) = (BufReader::new(reader.take(LONGEST_REQUEST)), String::new());
    let Ok(Ok(1..)) = timeout(REQUEST_PATIENCE, reader.read_line(&mut line)).await else {
        return;
    };
    let request = serde_json::from_str::<Request>(&line)
        .map_err(|error| format!("the request is not understood: {error}"));
    let mut hung_up = std::pin::pin!(async {
        tokio::io::copy(&mut reader, &mut tokio::io::sink())
            .await
            .ok()
    });

    let is_drill = matches!(request, Ok(Request::Drill { .. }));
    let result = match request {
        // A slot must not be claimed for a caller that has gone.
        Ok(request @ Request::BeginRun(_)) => tokio::select! {
            result = answer(agent, request) => result,
            _ = &mut hung_up => return,
        },
        Ok(request) => answer(agent, request).await,
        Err(error) => Err(error),
    };
    let is_drilling = is_drill && result.is_ok();
    let reply = json!(result.map_or_else(Reply::Error, Reply::Result));
    writer.write_all(format!("{reply}\n").as_bytes()).await.ok();
    if is_drilling {
        hung_up.await;
        agent.tell_machine(|machine, _| machine.end_drill());
    }
}

pub async fn serve_triggers(agent: &'static Agent, mut actions: mpsc::UnboundedReceiver<String>) {
    for action in ACTIONS {
        agent.outlets.tell_daemon(
            "axm:action",
            json!({ "action_name": action, "action_type": "custom" }),
        );
    }
    while let Some(action) = actions.recv().await {
        let request = serde_json::from_value(json!({ "command": action }));
        if let Some(request) = request.ok().filter(|_| ACTIONS.contains(&action.as_str())) {
            spawn_local(async move {
                let result = answer(agent, request)
                    .await
                    .unwrap_or_else(|error| json!({ "error": error }));
                agent.outlets.tell_daemon(
                    "axm:reply",
                    json!({ "action_name": action, "return": result }),
                );
            });
        }
    }
}

async fn answer(agent: &'static Agent, request: Request) -> Result<Value, String> {
    fn reply(result: impl Serialize) -> Result<Value, String> {
        Ok(json!(result))
    }
    match request {
        Request::Status => {}
        Request::Drain => agent.tell_machine(|machine, _| machine.ask_to_drain(Cause::Command)),
        Request::Resume => agent.tell_machine(|machine, facts| machine.resume(facts)),
        Request::Drill { force } => begin_drill(agent, force).await?,
        Request::Leader => {
            agent.refresh_fleet(AGE_FOR_DECIDING, LEADER_PATIENCE).await;
            return reply(agent.leader());
        }
        Request::BeginRun(request) => return reply(agent.begin_run(request).await?),
        Request::History => return reply(&*agent.history.get()),
        Request::Tasks => {
            let status = agent.status().await;
            return reply(TaskReport {
                leader: status.leader,
                tasks: status.tasks,
                runs: agent.ledger.get().runs.clone(),
            });
        }
        Request::Doctor => {
            let apps = agent.recent_apps(Duration::ZERO).await;
            let (home, settings, clouds, daemon_pid) = (
                &agent.home,
                &agent.settings,
                &agent.clouds,
                Some(agent.pm2.daemon_pid),
            );
            return reply(
                doctor::examine(&Subject {
                    home,
                    settings,
                    clouds,
                    apps: &apps,
                    daemon_pid,
                    unreachable: None,
                })
                .await,
            );
        }
    }
    reply(agent.status().await)
}

async fn begin_drill(agent: &'static Agent, force: bool) -> Result<(), String> {
    agent.sight.first_look().await;
    if agent.phase().is_going() {
        return Err(format!(
            "no drill now: {}",
            agent.phase_reason().unwrap_or_default()
        ));
    }
    if !force && (agent.sight.may_be_balanced() || agent.is_ready_polled()) {
        return Err(
            "this host is behind a load balancer, and a drill does not deregister it, so requests would fail; \
                    add --force to drill all the same"
                .into(),
        );
    }
    agent.tell_machine(|machine, _| machine.ask_to_drain(Cause::Drill));
    Ok(())
}
