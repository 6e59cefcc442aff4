//! Draws a replay's demand and workers.

use super::length;
use crate::cli::output::peaks;
use crate::scaling::Replay;

const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 260.0;
const MARGIN: f64 = 45.0;
const DIVISIONS: usize = 4;
const DEMAND_COLOUR: &str = "#7aa6d6";
const WORKERS_COLOUR: &str = "#c2410c";

pub fn draw(replay: &Replay) -> String {
    let (demand, workers) = (
        peaks(&replay.demand, WIDTH as usize),
        peaks(&replay.workers, WIDTH as usize),
    );
    let most = demand.iter().chain(&workers).copied().fold(1.0, f64::max);
    let top = (most / DIVISIONS as f64).ceil() * DIVISIONS as f64;
    let steps = |values: &[f64]| -> String {
        let step = |(index, value): (usize, &f64)| {
            format!(
                "V{:.1}H{:.1}",
                HEIGHT * (1.0 - value / top),
                WIDTH * (index + 1) as f64 / values.len() as f64
            )
        };
        values.iter().enumerate().map(step).collect()
    };
    let division = |index: usize| {
        let share = index as f64 / DIVISIONS as f64;
        let (x, y) = (WIDTH * share, HEIGHT * (1.0 - share));
        let (level, time) = (
            top * share,
            length(replay.score.seconds * index / DIVISIONS),
        );
        format!(
            r##"<line x2="{WIDTH}" y1="{y}" y2="{y}" stroke="#ddd"/><text x="-8" y="{y}" dy="4" text-anchor="end">{level}</text>
<text x="{x}" y="{HEIGHT}" dy="20" text-anchor="middle">{time}</text>
"##
        )
    };
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<g transform="translate({MARGIN} {MARGIN})">
<text y="-18"><tspan fill="{DEMAND_COLOUR}">■ demand, in cores</tspan><tspan dx="20" fill="{WORKERS_COLOUR}">— workers</tspan></text>
{}<path d="M0 {HEIGHT}{}V{HEIGHT}Z" fill="{DEMAND_COLOUR}"/>
<path d="M0 {HEIGHT}{}" fill="none" stroke="{WORKERS_COLOUR}" stroke-width="1.5"/>
</g>
</svg>
"##,
        WIDTH + 2.0 * MARGIN,
        HEIGHT + 2.0 * MARGIN,
        (0..=DIVISIONS).map(division).collect::<String>(),
        steps(&demand),
        steps(&workers),
    )
}
