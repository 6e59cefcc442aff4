//! `wait-for-notice`. Units are bound to it, so nothing but a notice may end it.

use super::output::remark;
use super::{Context, Exit, NO, block_on};
use crate::cloud::Clouds;
use crate::lifecycle::is_stale;
use crate::time::Moment;

pub fn wait(context: &Context) -> Exit {
    let settings = context.settings();
    let clouds = Clouds::new(&settings);
    block_on(async {
        let Some(cloud) = &clouds.parts.notices else {
            let cause = clouds
                .fault
                .as_deref()
                .unwrap_or("this host is on no known cloud");
            remark(format!(
                "No notice will be seen, since {cause}. Waiting all the same."
            ));
            return std::future::pending().await;
        };
        let mut is_failing = false;
        loop {
            let answer = cloud.interruption().await;
            match (&answer, std::mem::replace(&mut is_failing, answer.is_err())) {
                (Ok(Some(notice)), _) if !is_stale(notice, Moment::now()) => {
                    remark(format!(
                        "Received notice to shut-down at {}",
                        notice.at_text
                    ));
                    return NO;
                }
                (Err(error), false) => remark(format!("Still waiting, but {error}")),
                _ => {}
            }
            tokio::time::sleep(settings.host.poll_seconds).await;
        }
    })
}
