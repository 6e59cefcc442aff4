//! A seeded fleet that runs the real agenda, ranking, decision and claim code through churn and faults.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use futures_util::FutureExt;

use super::*;
use crate::lifecycle::Phase;
use crate::time::{Time, seconds};

const HOSTS: usize = 100;
const SLOTS: i64 = 10_000;
const PERIOD: i64 = 60_000;
const TICK: i64 = 15_000;
const TAKEOVER: Duration = seconds(15);
const CATCH_UP: Duration = seconds(300);

/// Fails 2% of requests, loses the reply to 5% of writes, and has outages.
struct Store {
    objects: RefCell<HashMap<String, Vec<u8>>>,
    random: RefCell<Rng>,
    is_down: bool,
}

impl Store {
    fn fault(&self, percent: u8) -> Result<(), String> {
        if self.is_down || self.random.borrow_mut().u8(..100) < percent {
            Err(String::new())
        } else {
            Ok(())
        }
    }
}

#[async_trait(?Send)]
impl ClaimStore for Store {
    async fn create(&self, key: &str, body: &[u8]) -> Result<bool, String> {
        self.fault(2)?;
        let mut objects = self.objects.borrow_mut();
        let created =
            !objects.contains_key(key) && objects.insert(key.to_owned(), body.to_vec()).is_none();
        self.fault(5).map(|()| created)
    }

    async fn read(&self, key: &str) -> Result<Vec<u8>, String> {
        self.fault(2)?;
        self.objects
            .borrow()
            .get(key)
            .cloned()
            .ok_or_else(String::new)
    }

    async fn check(&self) -> Result<(), String> {
        self.fault(0)
    }
}

struct Host {
    id: String,
    skew: i64,
    /// Changes when the module restarts.
    token: u64,
    agenda: Agenda,
    standing: Option<Standing>,
    /// Dead without notice: it runs nothing, but is still listed until then.
    listed_until: Option<i64>,
}

#[derive(Debug, Default)]
struct Tally {
    doubled: usize,
    missed: usize,
    /// Of the missed, those whose winner died holding the claim, and those lost to an outage of the store.
    winner_died: usize,
    store_down: usize,
}

struct World {
    random: Rng,
    hosts: Vec<Host>,
    /// The member list now and at recent ticks, newest first.
    views: VecDeque<Rc<View>>,
    store: Store,
    has_store: bool,
    runs: HashMap<Time, u32>,
    dead_tokens: BTreeSet<String>,
    down_ticks: BTreeSet<i64>,
    last_advance: Option<((Agenda, i64), Agenda)>,
}

impl World {
    fn new_host(random: &mut Rng) -> Host {
        let (id, token) = (format!("i-{:08x}", random.u32(..)), random.u64(..));
        Host {
            id,
            skew: random.i64(-5000..5000),
            token,
            agenda: Agenda::default(),
            standing: None,
            listed_until: None,
        }
    }

    /// About one replacement every ten slots, and a quarter of them take the leader.
    fn churn(&mut self, now: i64) {
        let leader = (0..HOSTS)
            .min_by_key(|index| &self.hosts[*index].id)
            .unwrap();
        let victim = if self.random.u8(..4) == 0 {
            leader
        } else {
            self.random.usize(..HOSTS)
        };
        let host = &mut self.hosts[victim];
        let event = self.random.u8(..80);
        if event < 6 {
            self.dead_tokens.insert(host.token.to_string());
            host.token = self.random.u64(..);
        }
        match event {
            0 => host.listed_until = Some(now),
            1 => host.listed_until = Some(now + 2 * PERIOD),
            6 => host.skew = self.random.i64(-5000..5000),
            _ => {}
        }
        let mut changed = self.views.is_empty();
        for host in self
            .hosts
            .iter_mut()
            .filter(|host| host.listed_until.is_some_and(|until| until <= now))
        {
            (*host, changed) = (Self::new_host(&mut self.random), true);
        }
        let listed = || {
            // Ranks stop at five, so the six lowest ids decide everything.
            let lowest: BTreeSet<_> = self.hosts.iter().map(|host| &host.id).collect();
            Fleet {
                scope: Scope::Group,
                name: "g".into(),
                serving: lowest.into_iter().take(6).cloned().collect(),
            }
        };
        self.views.push_front(if changed {
            Rc::new(View::Member(listed()))
        } else {
            self.views[0].clone()
        });
        self.views.truncate(3);
    }

    fn visit(&mut self, index: usize, schedule: &Schedule, true_time: i64) {
        let host = &mut self.hosts[index];
        let now = Time(true_time + host.skew);
        if now.0.div_euclid(PERIOD) > host.agenda.cursor.0.div_euclid(PERIOD) {
            // Most hosts ask the same question in turn, and the cron library is slow in a debug build.
            let question = (host.agenda.clone(), now.0.div_euclid(PERIOD));
            match &self.last_advance {
                Some((asked, answer)) if *asked == question => host.agenda = answer.clone(),
                _ => {
                    host.agenda.advance(schedule, CATCH_UP, now);
                    self.last_advance = Some((question, host.agenda.clone()));
                }
            }
            host.standing = None;
        }
        for slot in host.agenda.open.clone() {
            let standing = host.standing.get_or_insert_with(|| {
                let stale = &self.views[self.random.usize(..self.views.len())];
                let unreadable =
                    (self.random.u8(..100) == 0).then(|| View::Unreadable(String::new()));
                standing(
                    unreadable.as_ref().unwrap_or(stale),
                    &host.id,
                    Phase::InService,
                )
            });
            let situation = Situation {
                unavailable: None,
                standing: Some(standing),
                has_store: self.has_store,
                running_since: None,
                takeover: TAKEOVER,
                catch_up: CATCH_UP,
            };
            let runs = match decide(slot, &situation, now) {
                Decision::Wait => continue,
                Decision::Retry(_) => {
                    host.standing = None;
                    continue;
                }
                Decision::Claim => {
                    let claim = Claim::new(&host.token.to_string(), &host.id, now);
                    match claim
                        .attempt(&self.store, &slot.0.to_string())
                        .now_or_never()
                        .unwrap()
                    {
                        Claimed::Undecided(_) => continue,
                        // The module dies between the claim and the run; the slot is still open when it is back.
                        Claimed::Won if self.random.u16(..500) == 0 => {
                            self.dead_tokens.insert(
                                std::mem::replace(&mut host.token, self.random.u64(..)).to_string(),
                            );
                            continue;
                        }
                        claimed => claimed == Claimed::Won,
                    }
                }
                decision => decision == Decision::Run,
            };
            host.agenda.settle(slot);
            *self.runs.entry(slot).or_default() += u32::from(runs);
        }
    }

    fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        // The hosts first see the task in minute 1, and a task never runs merely because it is new.
        for slot in (2..=SLOTS + 1).map(|number| number * PERIOD) {
            let runs = self.runs.get(&Time(slot)).copied().unwrap_or_default();
            tally.doubled += usize::from(runs > 1);
            if runs == 0 {
                let claim = self.store.objects.borrow().get(&slot.to_string()).cloned();
                let token = claim.map(|body| {
                    serde_json::from_slice::<serde_json::Value>(&body).unwrap()["token"].clone()
                });
                let died =
                    token.is_some_and(|token| self.dead_tokens.contains(token.as_str().unwrap()));
                let chances =
                    (slot + TICK..slot + CATCH_UP.as_millis() as i64).step_by(TICK as usize);
                tally.missed += 1;
                tally.winner_died += usize::from(died);
                tally.store_down += usize::from(
                    !died
                        && chances
                            .into_iter()
                            .all(|tick| self.down_ticks.contains(&tick)),
                );
            }
        }
        tally
    }
}

fn simulate(has_store: bool) -> Tally {
    let mut random = Rng::with_seed(2026);
    let schedule = Schedule::parse("* * * * *", "UTC").unwrap();
    let mut world = World {
        hosts: (0..HOSTS).map(|_| World::new_host(&mut random)).collect(),
        store: Store {
            objects: RefCell::default(),
            random: random.fork().into(),
            is_down: false,
        },
        random,
        views: VecDeque::new(),
        has_store,
        runs: HashMap::new(),
        dead_tokens: BTreeSet::new(),
        down_ticks: BTreeSet::new(),
        last_advance: None,
    };
    for now in (TICK..(SLOTS + 7) * PERIOD).step_by(TICK as usize) {
        world.churn(now);
        // The store is out for eight minutes in every 2,000.
        world.store.is_down = (now / PERIOD + 1000) % 2000 < 8;
        if world.store.is_down {
            world.down_ticks.insert(now);
        }
        for index in 0..HOSTS {
            if world.hosts[index].listed_until.is_none() {
                world.visit(index, &schedule, now);
            }
        }
    }
    let tally = world.tally();
    println!("{HOSTS} hosts, {SLOTS} slots, claim store {has_store}: {tally:?}");
    tally
}

#[test]
fn a_claim_store_never_doubles_a_slot_and_misses_only_for_a_stated_reason() {
    let tally = simulate(true);
    assert_eq!(tally.doubled, 0);
    assert_eq!(tally.missed, tally.winner_died + tally.store_down);
    assert!(
        tally.winner_died > 0 && tally.store_down > 0 && tally.missed < 100,
        "{tally:?}"
    );
}

#[test]
fn the_member_list_alone_both_doubles_and_misses_some_slots() {
    let tally = simulate(false);
    assert!(
        (1..500).contains(&tally.doubled) && (1..1000).contains(&tally.missed),
        "{tally:?}"
    );
}
