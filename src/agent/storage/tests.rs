//! The samples were written in mid-drain by a release of their version. They never change: a new version adds its own.

use serde_json::{Value, json};

use super::*;
use crate::agent::instance::Memory;
use crate::agent::scaler::Policies;
use crate::tasks::{Ledger, Origin};

/// Whether `new` has every value that `old` has, in the same place.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old))),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

fn opened<T: DeserializeOwned>(text: &str) -> (T, Value) {
    let old = serde_json::from_str::<Value>(text).unwrap()["data"].take();
    (decode(text.as_bytes()).unwrap().1, old)
}

fn assert_nothing_is_lost((data, old): (impl Serialize, Value)) {
    assert!(holds(&json!(data), &old), "{}\n{old}", json!(data));
}

#[test]
fn files_of_version_1_open_whole() {
    assert_nothing_is_lost(opened::<Memory>(include_str!(
        "../stored-v1/lifecycle.json"
    )));
    assert_nothing_is_lost(opened::<Policies>(include_str!(
        "../stored-v1/scaling.json"
    )));
    assert_nothing_is_lost(opened::<crate::protocol::History>(include_str!(
        "../stored-v1/history.json"
    )));
}

#[test]
fn a_drain_of_version_1_keeps_its_processes_and_debts() {
    let (record, mut old) = opened::<crate::drain::Record>(include_str!("../stored-v1/drain.json"));
    // Which processes are workers, and whether they have had their signal, is read from PM2 again.
    let stop = old["stops"]["web"].as_object_mut().unwrap();
    stop.retain(|key, _| !["worker_pids", "grace_ends"].contains(&key.as_str()));
    assert_nothing_is_lost((record, old));
}

#[test]
fn a_run_that_version_1_began_is_followed_to_its_end() {
    let (mut ledger, mut old) = opened::<Ledger>(include_str!("../stored-v1/tasks.json"));
    ledger.migrate();
    let running = old.as_object_mut().unwrap().remove("running").unwrap()[0].take();
    let [slot] = ledger.slots.as_slice() else {
        panic!("one run was under way")
    };
    let (handle, times_out_at) = slot.process().unwrap();
    assert!(matches!(slot.origin, Origin::External { .. }));
    let carried = json!({
        "task": slot.task, "slot": slot.run.slot, "started_at": slot.run.started_at,
        "times_out_at": times_out_at, "handle": handle, "request_id": slot.token,
    });
    assert_eq!(carried, running);
    assert_eq!(
        json!(ledger.successes),
        json!({ "web": { "tick": "2026-12-25T22:07:06.103Z" } })
    );
    assert_nothing_is_lost((ledger, old));
}
