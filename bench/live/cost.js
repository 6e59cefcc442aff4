'use strict'

const { createScope, fixtureApp, freePort, sleep } = require('../../__test__/rig')
const { printTable } = require('../report.js')
const { none, ours, oursOnAws, peer } = require('./scalers.js')
const { cpuMs, footprint } = require('./usage.js')

/**
 * An app that gets every health check: the preload's reports, a `live_path` for each worker, and a `ready_url`.
 * @param {number} instances
 */
async function watchedApp(instances) {
  const port = await freePort()
  const pm2_lifecycle = { on_unhealthy: 'restart', live_path: '/', ready_url: `http://127.0.0.1:${port}/` }
  return fixtureApp({ port }, { instances, node_args: ['-r', require.resolve('../../graceful.js')], env: { pm2_lifecycle } })
}

/**
 * Starts a host whose scaler watches idle workers and has no reason to move them.
 * @param {import('./scalers.js').Scope} scope
 * @param {import('./scalers.js').Scaler} scaler
 * @param {number} workers
 * @param {boolean} [withHealth]
 */
async function startWatching(scope, scaler, workers, withHealth) {
  const settings = { min_workers: workers, max_workers: 2 * workers }
  const app = withHealth ? await watchedApp(workers) : fixtureApp({}, { instances: workers })
  const host = await scaler.start(scope, { settings, apps: [app] })
  await host.waitForEvents('start', workers)
  if (withHealth) await host.waitForStatus('the preload to report', ({ apps }) => apps[0].preloaded)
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
    return [withHealth ? `${scaler.name}, health on` : scaler.name, workers, own, daemon, ...memory]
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
    if (workers === 8) meters.push(await startWatching(round, ours, workers, true))
    await sleep(settleSeconds * 1000)
    rows.push(...(await Promise.all(meters.map((measure) => measure(seconds)))))
    await round.close()
  }
  const header = ['Module', 'Workers', 'Module CPU', 'Daemon CPU', 'Private memory', 'Resident memory']
  printTable(`Watching idle workers: CPU per 30 s, over ${seconds} s`, header, rows)
}

module.exports = { measureCost }
