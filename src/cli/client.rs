//! Calls the agent over its socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use crate::home::{Home, MODULE_NAME};
use crate::protocol::{Reply, Request};
use crate::time::{millis, seconds};

/// Every `pm2 set` restarts the module, and its socket is away for a second or two.
const RESTART_WAIT: Duration = seconds(5);
const MOST_DROPPED_CALLS: u32 = 5;
const REPLY_PATIENCE: Duration = seconds(120);

pub fn call<T: DeserializeOwned>(home: &Home, request: &Request) -> Result<T, String> {
    open_call(home, request).map(|(result, _)| result)
}

/// For a request that lasts as long as its connection.
pub fn open_call<T: DeserializeOwned>(
    home: &Home,
    request: &Request,
) -> Result<(T, UnixStream), String> {
    let (mut waiting_since, mut dropped_calls) = (Instant::now(), 0);
    let (line, stream) = loop {
        let error = match exchange(home, request) {
            Ok(exchanged) => break exchanged,
            Err(error) => error,
        };
        let is_dropped = matches!(
            error.kind(),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
        );
        let may_be_restarting = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused
        ) && home.state().exists();
        if is_dropped && dropped_calls < MOST_DROPPED_CALLS {
            (waiting_since, dropped_calls) = (Instant::now(), dropped_calls + 1);
        } else if !may_be_restarting || waiting_since.elapsed() > RESTART_WAIT {
            let advice = "Is the module running, as this user and in this PM2 home? See --pm2-home";
            return Err(format!(
                "cannot reach {MODULE_NAME} at {}: {error}. {advice}",
                home.agent_socket().display()
            ));
        }
        std::thread::sleep(millis(100));
    };
    match serde_json::from_str(&line) {
        Ok(Reply::Result(result)) => Ok((result, stream)),
        Ok(Reply::Error(cause)) => Err(cause),
        Err(error) => Err(format!(
            "the module's answer is not understood ({error}); install the same version of the command"
        )),
    }
}

fn exchange(home: &Home, request: &Request) -> io::Result<(String, UnixStream)> {
    let mut stream = UnixStream::connect(home.agent_socket())?;
    // A follower is answered only when its turn has come.
    stream
        .set_read_timeout((!matches!(request, Request::BeginRun(_))).then_some(REPLY_PATIENCE))?;
    stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())?;
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    if line.ends_with('\n') {
        Ok((line, stream))
    } else {
        Err(ErrorKind::UnexpectedEof.into())
    }
}
