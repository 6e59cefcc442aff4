'use strict'
// Seeded traces of common traffic shapes, in requests a second, for a run without a folder of real ones.

/**
 * A Lehmer generator: the same traces on every machine.
 * @param {number} seed
 */
function seeded(seed) {
  let state = (seed * 1_000_003) % 2_147_483_647
  return () => (state = (state * 48_271) % 2_147_483_647) / 2_147_483_647
}

/**
 * @param {number} [seed]
 * @returns {Record<string, number[]>}
 */
function generateTraces(seed = 1) {
  const random = seeded(seed)
  const normal = () => Math.sqrt(-2 * Math.log(random())) * Math.cos(2 * Math.PI * random())
  /** Counts around `rate(second)`, with the spread of independent arrivals. */
  const arrivals = (/** @type {number} */ seconds, /** @type {(second: number) => number} */ rate) =>
    Array.from({ length: seconds }, (_, second) => {
      const expected = rate(second)
      return Math.max(0, Math.round(expected + Math.sqrt(expected) * normal()))
    })

  let [spike, burst] = [0, 0]
  return {
    step: arrivals(3000, (second) => (second >= 300 && second < 1200 ? 1000 : 50)),
    ramp: arrivals(7200, (second) => 1000 - Math.abs(second - 3600) / 3.8),
    wave: arrivals(21_600, (second) => 550 - 450 * Math.cos((2 * Math.PI * second) / 10_800)),
    spikes: arrivals(10_800, () => {
      spike = 0.95 * spike + (random() < 1 / 900 ? 200 + 400 * random() : 0)
      return 200 + spike
    }),
    bursts: arrivals(3600, () => {
      if (random() < (burst ? 1 / 20 : 1 / 120)) burst = burst ? 0 : 10 + 40 * random()
      return burst
    }),
  }
}

module.exports = { generateTraces }
