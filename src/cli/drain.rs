//! `drain`, `resume` and `drill`. The agent does the work; these ask for it and follow it through status.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::client::{call, open_call};
use super::output::remark;
use super::{Context, Exit, NO, YES, views};
use crate::protocol::{DrainReport, Request, Status, Step};
use crate::time::{millis, seconds};

const POLL: Duration = millis(100);
const RETURN_PATIENCE: Duration = seconds(120);

pub fn drain(context: &Context) -> Exit {
    let Some(report) = follow(context, call(&context.home, &Request::Drain)?)? else {
        remark("The drain was undone before it finished.");
        return Ok(NO);
    };
    context.show(&report, views::drain);
    Ok(YES)
}

pub fn resume(context: &Context) -> Exit {
    let status = await_apps(context, call(&context.home, &Request::Resume)?)?;
    context.show(&status, views::phase);
    Ok(explain_absence(&status))
}

pub fn drill(context: &Context, yes: bool, force: bool) -> Exit {
    if !yes
        && !agrees("A drill stops this host's apps for real, and then starts them again. Go on?")
    {
        return Ok(NO);
    }
    // The agent ends the drill when this connection closes, however this process ends.
    let (status, mut connection): (Status, _) =
        open_call(&context.home, &Request::Drill { force })?;
    let report = follow(context, status)?
        .ok_or("the drill was interrupted, and the apps are being started again")?;
    // The agent closes its side once the drill is undone.
    connection
        .shutdown(Shutdown::Write)
        .and_then(|()| connection.read(&mut [0]))
        .ok();
    context.show(&report, views::drain);

    Ok(explain_absence(&await_apps(
        context,
        call(&context.home, &Request::Status)?,
    )?))
}

fn agrees(question: &str) -> bool {
    write!(std::io::stderr(), "{question} [y/N] ").ok();
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).ok();
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Shows each step that takes a while. `None` if the drain is undone.
fn follow(context: &Context, mut status: Status) -> Result<Option<DrainReport>, String> {
    let (mut seen, mut shown) = (None, None);
    loop {
        match status.drain {
            Some(report) if report.step == Step::Done => return Ok(Some(report)),
            Some(DrainReport { step, .. }) => {
                if seen.replace(step) == Some(step) && shown.replace(step) != Some(step) {
                    remark(format!("{}...", views::step(step)));
                }
            }
            None => return Ok(None),
        }
        sleep(POLL);
        status = call(&context.home, &Request::Status)?;
    }
}

/// Those that a drain stopped and that PM2 still lists.
fn awaited_apps(status: &Status) -> Vec<&str> {
    status
        .apps
        .iter()
        .filter(|app| status.stopped_apps.contains(&app.name))
        .map(|app| app.name.as_str())
        .collect()
}

fn await_apps(context: &Context, mut status: Status) -> Result<Status, String> {
    let began = Instant::now();
    while !status.phase.is_going()
        && !awaited_apps(&status).is_empty()
        && began.elapsed() < RETURN_PATIENCE
    {
        sleep(POLL);
        status = call(&context.home, &Request::Status)?;
    }
    Ok(status)
}

/// The exit status: no if the apps are not back, with the reason on standard error.
fn explain_absence(status: &Status) -> i32 {
    if status.phase.is_going() {
        remark(format!(
            "The apps stay stopped: {}.",
            status.phase_reason.as_deref().unwrap_or_default()
        ));
    } else if let names @ [_, ..] = awaited_apps(status).as_slice() {
        remark(format!(
            "Not running again yet: {}. See pm2 logs.",
            names.join(", ")
        ));
    } else {
        return YES;
    }
    NO
}
