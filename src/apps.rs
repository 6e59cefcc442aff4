//! PM2's apps joined with their settings, and what follows from the two together.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::home::MODULE_NAME;
use crate::lifecycle::Needs;
use crate::pm2::{App, WorkerState};
use crate::scaling::Reason;
use crate::settings::{AppSettings, Ceiling, DrainMode, ScalingMode, Settings};

pub struct Managed {
    pub app: App,
    pub settings: Rc<AppSettings>,
}

/// One listing. Modules are not among its apps.
#[derive(Default)]
pub struct Apps {
    pub all: Vec<Managed>,
    pub other_scaler: Option<String>,
}

impl Apps {
    /// Settings that have not changed since `previous` are not parsed again.
    pub fn new(listed: Vec<App>, settings: &Settings, previous: &Apps) -> Self {
        let scales = |app: &App| {
            app.name != MODULE_NAME
                && ["autoscal", "smartscal"]
                    .iter()
                    .any(|word| app.name.replace('-', "").contains(word))
        };
        let other_scaler = listed
            .iter()
            .find(|app| app.is_module && scales(app) && app.has(WorkerState::Online));
        let other_scaler = other_scaler.map(|module| module.name.clone());
        let manage = |app: App| {
            let unchanged = previous.named(&app.name).filter(|known| {
                known.app.autoscale_block == app.autoscale_block
                    && known.app.lifecycle_block == app.lifecycle_block
            });
            let parse = || {
                AppSettings::parse(
                    &app.name,
                    &app.autoscale_block,
                    &app.lifecycle_block,
                    settings,
                )
                .into()
            };
            Managed {
                settings: unchanged.map_or_else(parse, |known| known.settings.clone()),
                app,
            }
        };
        // Started by hand rather than installed, we are an ordinary app to PM2, and must still not stop ourselves.
        let is_app = |app: &App| {
            !app.is_module
                && app
                    .workers
                    .iter()
                    .all(|worker| worker.pid != std::process::id())
        };
        Apps {
            all: listed.into_iter().filter(is_app).map(manage).collect(),
            other_scaler,
        }
    }

    pub fn named(&self, name: &str) -> Option<&Managed> {
        self.all.iter().find(|managed| managed.app.name == name)
    }

    /// The apps that a drain stops, in stopping order. `early` apps have a head start, so only the last tier waits for them.
    pub fn tiers(&self, counts: impl Fn(&App) -> bool) -> Vec<Vec<&Managed>> {
        let with_mode = |mode| {
            self.all
                .iter()
                .filter(move |managed| managed.settings.lifecycle.drain == mode)
        };
        let mut tiers = BTreeMap::<i32, Vec<&Managed>>::new();
        for managed in with_mode(DrainMode::Normal).filter(|managed| counts(&managed.app)) {
            tiers
                .entry(managed.settings.lifecycle.drain_order)
                .or_default()
                .push(managed);
        }
        let last = tiers.keys().next_back().copied().unwrap_or_default();
        for managed in with_mode(DrainMode::Early).filter(|managed| counts(&managed.app)) {
            tiers.entry(last).or_default().push(managed);
        }
        tiers.into_values().collect()
    }

    /// What rules scaling out for an app, whatever its load.
    pub fn lasting_hold(
        &self,
        managed: &Managed,
        settings: &Settings,
        cpus: usize,
    ) -> Option<Reason> {
        let (app, rules) = (&managed.app, &managed.settings.scaling);
        let holds = [
            (Reason::Off, settings.host.scaling == ScalingMode::Off),
            (
                Reason::Ignored,
                settings
                    .host
                    .ignore_apps
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(&app.name)),
            ),
            (Reason::Disabled, !managed.settings.is_enabled),
            (Reason::ForkMode, !app.is_cluster),
            (Reason::BadSetting, managed.settings.scaling_fault.is_some()),
            (
                Reason::OtherScaler,
                self.other_scaler.is_some() && settings.host.scaling == ScalingMode::On,
            ),
            // A shrunken app could never grow back.
            (
                Reason::DefaultCeiling,
                rules.ceiling_setting() == Ceiling::Default && rules.ceiling(cpus) == 1,
            ),
        ];
        holds
            .into_iter()
            .find_map(|(reason, applies)| applies.then_some(reason))
    }
}

pub fn stopping_needs(tiers: &[Vec<&Managed>], settings: &Settings) -> Needs {
    let longest = |tier: &Vec<&Managed>| {
        tier.iter()
            .map(|managed| managed.app.kill_timeout)
            .max()
            .unwrap_or(Duration::ZERO)
    };
    Needs {
        tiers: tiers.iter().map(longest).collect(),
        before_command: !settings.host.before_drain_command.is_empty(),
        after_command: !settings.host.after_drain_command.is_empty(),
    }
}
