//! Cron expressions, and which of a task's slots this host still has to settle.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::text::excerpt;
use crate::time::{Time, seconds};

/// The most slots that one task catches up on.
const MOST_OPEN: usize = 100;
/// A clock that goes back by more than this was wrong before, so the schedule starts afresh.
const CLOCK_CORRECTION: Duration = seconds(3 * 3600);

#[derive(Clone)]
pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
    text: String,
}

impl Schedule {
    pub fn parse(cron: &str, zone: &str) -> Result<Self, String> {
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let fields = cron.split_whitespace().collect::<Vec<_>>().join(" ");
        let refused = |cause: String| {
            format!(
                "cron = {:?}: {cause}; give five fields, or six with seconds first",
                excerpt(cron, 60)
            )
        };
        let schedule = Schedule {
            cron: parser
                .parse(&fields)
                .map_err(|error| refused(excerpt(error.to_string().trim_end_matches('.'), 120)))?,
            zone: TimeZone::get(&zone.replace(' ', "_")).map_err(|_| {
                format!(
                    "timezone = {:?}: not in this host's time zone database; use a name such as Europe/London",
                    excerpt(zone, 60)
                )
            })?,
            text: format!("{fields} {zone}"),
        };
        schedule
            .next_after(Time(0))
            .ok_or_else(|| refused("no date ever matches".into()))?;
        Ok(schedule)
    }

    pub fn next_after(&self, time: Time) -> Option<Time> {
        let whole_second = Timestamp::from(Time(time.0 - time.0.rem_euclid(1000)));
        let next = self
            .cron
            .find_next_occurrence(&whole_second.to_zoned_datetime(self.zone.clone()), false)
            .ok()?;
        Some(next.timestamp().into())
    }
}

/// One task's place in its schedule. The cursor only moves forward, so a step of the clock repeats no slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Agenda {
    schedule: String,
    /// Every slot up to here has been opened.
    pub cursor: Time,
    /// Due and not yet settled, oldest first.
    pub open: Vec<Time>,
}

impl Agenda {
    /// Opens the slots that have come due within `window`. Returns the first of any that are too old to open.
    pub fn advance(&mut self, schedule: &Schedule, window: Duration, now: Time) -> Option<Time> {
        let corrected = self.cursor.since(now) > CLOCK_CORRECTION;
        if self.schedule != schedule.text || corrected {
            // A task never runs merely because it is new or has changed.
            let cursor = if corrected { now } else { now.max(self.cursor) };
            *self = Agenda {
                schedule: schedule.text.clone(),
                cursor,
                open: Vec::new(),
            };
        }
        let mut lost = schedule
            .next_after(self.cursor)
            .filter(|slot| *slot <= now - window);
        if lost.is_some() {
            self.cursor = now - window;
        }
        while let Some(slot) = schedule.next_after(self.cursor).filter(|slot| *slot <= now) {
            self.cursor = slot;
            self.open.push(slot);
            if self.open.len() > MOST_OPEN {
                let oldest = self.open.remove(0);
                lost = lost.or(Some(oldest));
            }
        }
        lost
    }

    pub fn settle(&mut self, slot: Time) {
        self.open.retain(|open| *open != slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(cron: &str, from: &str, count: usize) -> Vec<Time> {
        let schedule = Schedule::parse(cron, "America/New_York").unwrap();
        std::iter::successors(Time::parse(from), |time| schedule.next_after(*time))
            .skip(1)
            .take(count)
            .collect()
    }

    fn times(texts: [&str; 3]) -> [Time; 3] {
        texts.map(|text| Time::parse(&format!("2026-{text}:00Z")).unwrap())
    }

    #[test]
    fn a_daily_task_runs_once_on_both_daylight_saving_days() {
        let (spring, autumn) = ("2026-03-07T00:00:00Z", "2026-10-31T00:00:00Z");
        assert_eq!(
            slots("30 2 * * *", spring, 3),
            times(["03-07T07:30", "03-08T07:00", "03-09T06:30"])
        );
        assert_eq!(
            slots("30 1 * * *", spring, 3),
            times(["03-07T06:30", "03-08T06:30", "03-09T05:30"])
        );
        assert_eq!(
            slots("30 2 * * *", autumn, 3),
            times(["10-31T06:30", "11-01T07:30", "11-02T07:30"])
        );
        assert_eq!(
            slots("30 1 * * *", autumn, 3),
            times(["10-31T05:30", "11-01T05:30", "11-02T06:30"])
        );
    }

    #[test]
    fn a_daily_task_does_not_run_again_when_the_module_starts_in_the_repeated_hour() {
        assert_eq!(
            slots("30 1 * * *", "2026-11-01T06:10:00Z", 1),
            [Time::parse("2026-11-02T06:30:00Z").unwrap()]
        );
    }

    #[test]
    fn a_task_for_every_minute_keeps_its_spacing_across_both_changes() {
        for from in ["2026-03-08T05:00:00Z", "2026-11-01T04:00:00Z"] {
            assert!(
                slots("* * * * *", from, 240)
                    .windows(2)
                    .all(|pair| pair[1].since(pair[0]) == seconds(60))
            );
        }
    }

    #[test]
    fn neither_a_start_nor_a_step_back_of_the_clock_opens_a_slot() {
        let (schedule, mut agenda) = (
            Schedule::parse("* * * * *", "UTC").unwrap(),
            Agenda::default(),
        );
        let mut opened_at = |second: i64| {
            agenda.advance(&schedule, seconds(300), Time(second * 1000));
            std::mem::take(&mut agenda.open)
        };
        assert_eq!(opened_at(60), []);
        assert_eq!(opened_at(121), [Time(120_000)]);
        assert_eq!([opened_at(116), opened_at(121)], [[], []]);
    }

    #[test]
    fn only_slots_inside_the_window_are_caught_up() {
        let (schedule, mut agenda) = (
            Schedule::parse("* * * * *", "UTC").unwrap(),
            Agenda::default(),
        );
        agenda.advance(&schedule, seconds(100), Time(0));
        assert_eq!(
            agenda.advance(&schedule, seconds(100), Time(610_000)),
            Some(Time(60_000))
        );
        assert_eq!(agenda.open, [Time(540_000), Time(600_000)]);
    }
}
