//! Turns PM2's process list into apps. Fields are read leniently, since an app's `env` can overwrite any of them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::time::{Time, millis};

const DEFAULT_KILL_TIMEOUT_MS: u64 = 1600;
const DEFAULT_LISTEN_TIMEOUT_MS: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkerState {
    Launching,
    Online,
    Stopping,
    /// Somebody stopped it, or it is a one-shot job that has ended.
    Stopped,
    /// Dead, and PM2 is about to start it again.
    Crashed,
    /// PM2 has given up on it.
    Errored,
}

#[derive(Clone, Debug)]
pub struct Worker {
    pub id: u64,
    pub pid: u32,
    pub instance: u64,
    pub state: WorkerState,
    pub started_at: Time,
    pub restarts: u64,
}

impl Worker {
    /// Whether it runs, or will without anybody's help.
    pub fn is_active(&self) -> bool {
        !matches!(self.state, WorkerState::Stopped | WorkerState::Errored)
    }
}

#[derive(Clone, Debug)]
pub struct App {
    pub name: String,
    pub is_module: bool,
    pub is_cluster: bool,
    /// The package manager that PM2 runs in place of the app itself.
    pub wrapper: Option<&'static str>,
    pub kill_timeout: Duration,
    pub has_own_kill_timeout: bool,
    pub listen_timeout: Duration,
    pub autoscale_block: Value,
    pub lifecycle_block: Value,
    /// In order of instance number.
    pub workers: Vec<Worker>,
}

impl App {
    pub fn workers_in(&self, state: WorkerState) -> impl Iterator<Item = &Worker> {
        self.workers
            .iter()
            .filter(move |worker| worker.state == state)
    }

    pub fn has(&self, state: WorkerState) -> bool {
        self.workers_in(state).next().is_some()
    }

    pub fn active(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| worker.is_active())
    }

    pub fn is_stopped(&self) -> bool {
        self.workers
            .iter()
            .all(|worker| matches!(worker.state, WorkerState::Stopped | WorkerState::Stopping))
    }
}

/// What a command needs in order to run as an app does. Holds secrets, hence no `Debug`.
pub struct Launch {
    pub directory: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::borrow::Borrow<str> for Key<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

#[derive(Deserialize, Default)]
struct Fields<'a>(#[serde(borrow)] BTreeMap<Key<'a>, &'a RawValue>);

impl<'a> Fields<'a> {
    fn get<T: Deserialize<'a>>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.0.get(key)?.get()).ok()
    }

    fn text(&self, key: &str) -> String {
        self.get(key).unwrap_or_default()
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.0
            .get(key)?
            .get()
            .trim_matches('"')
            .parse::<f64>()
            .ok()
            .map(|number| number.min(1e15) as u64)
    }

    fn environment(&self) -> Fields<'a> {
        self.get("env").unwrap_or_default()
    }

    fn instance_variable(&self) -> String {
        self.get("instance_var")
            .unwrap_or_else(|| "NODE_APP_INSTANCE".into())
    }
}

#[derive(Deserialize)]
struct Entry<'a> {
    pid: Option<u32>,
    #[serde(borrow)]
    pm2_env: Fields<'a>,
}

impl Entry<'_> {
    fn name(&self) -> String {
        self.pm2_env
            .get("name")
            .or_else(|| self.pm2_env.number("name").map(|name| name.to_string()))
            .unwrap_or_default()
    }

    fn worker(&self) -> Option<Worker> {
        let fields = &self.pm2_env;
        let pid = self.pid.unwrap_or_default();
        let restarts_itself = fields.get("autorestart") != Some(false);
        let state = match fields.text("status").as_str() {
            "online" if pid != 0 => WorkerState::Online,
            "launching" => WorkerState::Launching,
            "stopping" => WorkerState::Stopping,
            "errored" => WorkerState::Errored,
            // A crash keeps its old pid. With a restart delay, PM2 says "waiting" even of what it will not restart.
            "stopped" | "waiting restart" if pid == 0 => WorkerState::Stopped,
            _ if restarts_itself => WorkerState::Crashed,
            _ => WorkerState::Stopped,
        };
        Some(Worker {
            id: fields.number("pm_id")?,
            pid,
            instance: fields
                .number(&fields.instance_variable())
                .unwrap_or_default(),
            state,
            started_at: Time(fields.number("pm_uptime").unwrap_or_default() as i64),
            restarts: fields.number("restart_time").unwrap_or_default(),
        })
    }

    fn app(&self, name: String) -> App {
        let fields = &self.pm2_env;
        let environment = fields.environment();
        let kill_timeout = fields.number("kill_timeout").filter(|timeout| *timeout > 0);
        App {
            name,
            is_module: fields.get("pmx_module") == Some(true),
            is_cluster: fields.text("exec_mode") == "cluster_mode",
            wrapper: self.wrapper(),
            kill_timeout: millis(
                kill_timeout
                    .or(fields.number("PM2_KILL_TIMEOUT"))
                    .unwrap_or(DEFAULT_KILL_TIMEOUT_MS),
            ),
            has_own_kill_timeout: kill_timeout
                .is_some_and(|timeout| timeout != DEFAULT_KILL_TIMEOUT_MS),
            listen_timeout: millis(
                fields
                    .number("listen_timeout")
                    .unwrap_or(DEFAULT_LISTEN_TIMEOUT_MS),
            ),
            autoscale_block: environment.get("pm2_autoscale").unwrap_or_default(),
            lifecycle_block: environment.get("pm2_lifecycle").unwrap_or_default(),
            workers: Vec::new(),
        }
    }

    fn wrapper(&self) -> Option<&'static str> {
        // PM2 runs a script with a space in it as `bash -c SCRIPT`.
        let arguments: Vec<String> = self.pm2_env.get("args").unwrap_or_default();
        let script = match arguments.as_slice() {
            [flag, line] if flag == "-c" => line.split(' ').next().unwrap_or_default().to_owned(),
            _ => self.pm2_env.text("pm_exec_path"),
        };
        let program = script
            .rsplit('/')
            .next()?
            .trim_end_matches(".js")
            .trim_end_matches(".cjs")
            .trim_end_matches("-cli");
        ["npm", "npx", "yarn", "pnpm"]
            .into_iter()
            .find(|wrapper| *wrapper == program)
    }
}

pub fn apps(json: &str) -> serde_json::Result<Vec<App>> {
    let mut apps: Vec<App> = Vec::new();
    for entry in serde_json::from_str::<Vec<Entry>>(json)? {
        let Some(worker) = entry.worker() else {
            continue;
        };
        let name = entry.name();
        let index = apps
            .iter()
            .rposition(|app| app.name == name)
            .unwrap_or_else(|| {
                apps.push(entry.app(name));
                apps.len() - 1
            });
        apps[index].workers.push(worker);
    }
    for app in &mut apps {
        app.workers
            .sort_by_key(|worker| (worker.instance, worker.id));
    }
    Ok(apps)
}

/// PM2 keeps its options among a process's variables, and only their spelling tells them apart.
pub fn is_pm2s_own(name: &str) -> bool {
    let looks_like_an_option = name.starts_with(|first: char| first.is_lowercase() || first == '_');
    looks_like_an_option && !name.ends_with("_proxy") && !name.starts_with("npm_")
        || name.starts_with("NODE_CHANNEL_")
        || name == "NODE_APP_INSTANCE"
}

pub fn launch(json: &str, app: &str) -> serde_json::Result<Option<Launch>> {
    let entries: Vec<Entry> = serde_json::from_str(json)?;
    let Some(Entry {
        pm2_env: fields, ..
    }) = entries.into_iter().find(|entry| entry.name() == app)
    else {
        return Ok(None);
    };
    // These describe one worker, which a task is not.
    let instance_variable = fields.instance_variable();
    let per_worker = |key: &str| {
        [
            &instance_variable,
            "NODE_APP_INSTANCE",
            "NODE_UNIQUE_ID",
            "unique_id",
            app,
        ]
        .contains(&key)
            || key.starts_with("pm_")
            || key.starts_with("NODE_CHANNEL_")
    };
    // A reload replaces `env` with the ecosystem file's. What the app inherited then lives on only among PM2's own fields.
    let declared = fields.environment().0;
    let inherited = fields.0.iter().filter(|(key, _)| !is_pm2s_own(&key.0));
    let variables = inherited
        .chain(&declared)
        .filter(|(key, _)| !per_worker(&key.0));
    let environment = variables.map(|(key, raw)| {
        (
            key.0.to_string(),
            serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned()),
        )
    });
    Ok(Some(Launch {
        directory: fields.text("pm_cwd").into(),
        environment: environment.collect(),
        uid: fields.number("uid").map(|uid| uid as u32),
        gid: fields.number("gid").map(|gid| gid as u32),
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_status_is_read_together_with_the_pid() {
        for (status, pid, autorestart, expected) in [
            ("online", 7, true, WorkerState::Online),
            ("online", 0, true, WorkerState::Crashed),
            ("stopped", 7, true, WorkerState::Crashed),
            ("stopped", 0, true, WorkerState::Stopped),
            ("waiting restart", 7, true, WorkerState::Crashed),
            ("waiting restart", 0, true, WorkerState::Stopped),
            ("waiting restart", 0, false, WorkerState::Stopped),
        ] {
            let entry = json!([{ "pid": pid, "pm2_env": { "name": "a", "pm_id": 1, "status": status, "autorestart": autorestart } }]);
            assert_eq!(
                apps(&entry.to_string()).unwrap()[0].workers[0].state,
                expected,
                "{status} with pid {pid}"
            );
        }
    }

    #[test]
    fn workers_are_ordered_by_the_apps_own_instance_variable() {
        let entry = |id, number| json!({ "pm2_env": { "name": "a", "pm_id": id, "instance_var": "N", "N": number, "\"": 1 } });
        let listed = apps(&json!([entry(3, json!("1")), entry(9, json!(0))]).to_string()).unwrap();
        assert_eq!(
            listed[0]
                .workers
                .iter()
                .map(|worker| worker.id)
                .collect::<Vec<_>>(),
            [9, 3]
        );
    }
}
