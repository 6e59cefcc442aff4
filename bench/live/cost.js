'use strict'

const { createScope, fixtureApp, sleep } = require('../../__test__/rig')
const { printTable } = require('../report.js')
const { none, ours, oursOnAws, peer } = require('./scalers.js')
const { cpuMs, footprint } = require('./usage.js')

/**
 * Starts a host whose scaler watches idle workers and has no reason to move them.
 * @param {import('./scalers.js').Scope} scope
 * @param {import('./scalers.js').Scaler} scaler
 * @param {number} workers
 */
async function startWatching(scope, scaler, workers) {
  const settings = { min_workers: workers, max_workers: 2 * workers }
  const host = await scaler.start(scope, { settings, apps: [fixtureApp({}, { instances: workers })] })
  await host.waitForEvents('start', workers)
  /** @type {number | undefined} */
  const modulePid = (await host.list()).find(({ pm2_env: env }) => env.pmx_module)?.pid

  /** @param {number} seconds */
  return async (seconds) => {
    const pids = [host.daemonPid(), ...(modulePid ? [modulePid] : [])]
    const before = pids.map(cpuMs)
    await sleep(seconds * 1000)
    const spent = pids.map((pid, index) => cpuMs(pid) - before[index])
    const [daemon, own = ''] = spent.map((ms) => `${Math.round((ms * 30) / seconds)} ms`)
    const used = modulePid ? footprint(modulePid) : undefined
    const memory = [used?.privateMb, used?.residentMb].map((mb) => (mb ? `${mb.toFixed(1)} MB` : ''))
    if (host.events('start').length !== workers) throw new Error(`workers were started under ${scaler.name}`)
    return [scaler.name, workers, own, daemon, ...memory]
  }
}

/**
 * Each scaler has a PM2 of its own, and all are measured over the same seconds.
 * @param {import('../index.js').Options} options
 */
async function measureCost({ scope, quick }) {
  const [settleSeconds, seconds] = quick ? [10, 30] : [30, 120]
  const rows = []
  for (const workers of quick ? [8] : [8, 80]) {
    const round = createScope()
    scope.after(round.close)
    const meters = []
    for (const scaler of [none, peer, ours, oursOnAws]) meters.push(await startWatching(round, scaler, workers))
    await sleep(settleSeconds * 1000)
    rows.push(...(await Promise.all(meters.map((measure) => measure(seconds)))))
    await round.close()
  }
  const header = ['Module', 'Workers', 'Module CPU', 'Daemon CPU', 'Private memory', 'Resident memory']
  printTable(`Watching idle workers: CPU per 30 s, over ${seconds} s`, header, rows)
}

module.exports = { measureCost }
