'use strict'

// Our figures come from the installed `pm2-lifecycle replay`; only the peers' are modelled here.

const fs = require('node:fs')
const { startHost } = require('../../__test__/rig')
const { printTable, printTimings } = require('../report.js')
const { loadTraces, writeTraces } = require('./files.js')
const { generateTraces } = require('./generated.js')
const { simulate, sum, toCores } = require('./model.js')
const { hpa, smartscale } = require('./peer-rules.js')
const { drawPlot } = require('./plot.js')

/**
 * @typedef {import('../index.js').Options} Options
 * @typedef {import('./model.js').Score} Score
 */

const RULES = ['pm2-lifecycle-rs', 'pm2-smartscale', 'Kubernetes HPA']
const TRADED_SETTINGS = [
  [],
  ['min_seconds_to_release_worker=600'],
  ['min_seconds_to_release_worker=60'],
  ['min_seconds_to_release_worker=20'],
  ['max_workers=8'],
  ['max_workers=4'],
  ['max_step=2'],
  ['max_step=1'],
]
const MONTH_SECONDS = 31 * 86_400

/**
 * The replay command of a fresh install, so at default settings.
 * @param {Options} options
 */
async function installReplay({ scope, cores, peakCores }) {
  const host = await startHost(scope, { start: false })
  return async (/** @type {string} */ file, /** @type {string[]} */ ...args) => {
    const sizing = ['--cores', String(cores), '--peak-cores', String(peakCores)]
    const { code, stdout, stderr } = await host.cli(['replay', file, ...sizing, ...args])
    if (code !== 0) throw new Error(stderr)
    return stdout
  }
}

/** @param {Score} score */
const summarise = ({ unserved_percent: unserved, mean_workers: workers, steps }) =>
  `${unserved.toFixed(unserved < 0.1 ? 3 : 2)}%, ${workers.toFixed(2)}, ${steps}`

/** @param {Options} options */
const legend = ({ cores, peakCores }) => `unserved demand, mean workers, steps (${cores} cores, peak ${peakCores})`

/** @param {Options} options */
async function compareRules(options) {
  const replay = await installReplay(options)
  const ceiling = Math.max(1, options.cores - 1)
  /** @type {Array<{ name: string, demand: number[], runs: Array<Score & { workers: number[] }> }>} */
  const results = []
  for (const { name, file, rates } of loadTraces(options)) {
    const demand = toCores(rates, options.peakCores)
    const seconds = (await replay(file, '--csv')).trim().split('\n').slice(1)
    const workers = seconds.map((row) => Number(row.split(',')[2]))
    const ours = { ...JSON.parse(await replay(file, '--json')), workers }
    results.push({ name, demand, runs: [ours, simulate(demand, smartscale(ceiling)), simulate(demand, hpa(ceiling))] })
  }

  const rows = results.map(({ name, runs }) => [name, ...runs.map(summarise)])
  const steps = RULES.map((_, rule) => sum(results.map(({ runs }) => runs[rule].steps)))
  printTable(`Rules: ${legend(options)}`, ['Trace', ...RULES], [...rows, ['Steps in all', ...steps]])
  if (options.plot) fs.writeFileSync(options.plot, drawPlot(RULES, results))
}

/** @param {Options} options */
async function showTrade(options) {
  const replay = await installReplay(options)
  const traces = loadTraces(options)
  const rows = []
  for (const settings of TRADED_SETTINGS) {
    const args = ['--json', ...settings.flatMap((setting) => ['--set', setting])]
    const replies = await Promise.all(traces.map(({ file }) => replay(file, ...args)))
    rows.push([settings.join(' ') || 'defaults', ...replies.map((reply) => summarise(JSON.parse(reply)))])
  }
  printTable(`Settings: ${legend(options)}`, ['Setting', ...traces.map(({ name }) => name)], rows)
}

/** @param {Options} options */
async function measureReplaySpeed(options) {
  const replay = await installReplay(options)
  const shapes = Object.values(generateTraces()).flat()
  const month = Array.from({ length: MONTH_SECONDS }, (_, second) => shapes[second % shapes.length])
  const [{ file }] = writeTraces(options.scope, { month })
  const runs = []
  while (runs.length < (options.quick ? 1 : 5)) {
    const start = performance.now()
    await replay(file)
    runs.push(performance.now() - start)
  }
  printTimings('Replay speed', { [`${MONTH_SECONDS.toLocaleString('en')} rows`]: runs })
}

module.exports = { compareRules, measureReplaySpeed, showTrade }
