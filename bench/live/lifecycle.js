'use strict'

// Every time is taken outside the module: by the workers, and by the stand-in cloud. Settings are the defaults.

const { createScope, fixtureApp, freePort, sleep, startHost } = require('../../__test__/rig')
const { startAws } = require('../../__test__/stand-in/aws')
const { printTimings } = require('../report.js')

const WORKERS = 8
const STOP_MS = 3000

/** @typedef {(scope: import('./scalers.js').Scope) => Promise<Record<string, number>>} Scenario */

/**
 * A host in service, caught at a random point between two polls.
 * @param {import('./scalers.js').Scope} scope
 * @param {number} workers
 */
async function startInService(scope, workers) {
  const cloud = await startAws(scope)
  const instance = await cloud.addInstance()
  const apps = [fixtureApp({ stopMs: STOP_MS }, { instances: workers })]
  const host = await startHost(scope, { instance, apps })
  await host.waitForEvents('start', workers)
  await host.waitForStatus('the hooks to be read', (status) => status.cloud.terminate_hooks.length > 0)
  await sleep(2000 + 1000 * Math.random())
  return { cloud, instance, host }
}

/** @type {Scenario} */
async function spotNotice(scope) {
  const { instance, host } = await startInService(scope, 1)
  const postedAt = Date.now()
  instance.postSpotNotice()
  const [signal] = await host.waitForEvents('signal')
  return { 'Spot notice to the stop signal': signal.at - postedAt }
}

/** @type {Scenario} */
async function scaleIn(scope) {
  const { cloud, instance, host } = await startInService(scope, WORKERS)
  const waitingAt = Date.now()
  cloud.scaleIn(instance)
  const completion = await host.waitFor('the hook to complete', () => cloud.completions[0])
  const signalledAt = new Map(host.events('signal').map(({ pid, at }) => [pid, at]))
  const stopTimes = host.events('exit').map(({ pid, at }) => at - Number(signalledAt.get(pid)))
  if (stopTimes.length !== WORKERS) throw new Error(`only ${stopTimes.length} workers exited cleanly`)
  const slowest = Math.max(...stopTimes)
  return {
    'Drain, over the slowest worker': completion.at - Math.min(...signalledAt.values()) - slowest,
    'Wait state to completed hook, over the slowest worker': completion.at - waitingAt - slowest,
  }
}

/** @type {Scenario} */
async function launch(scope) {
  const cloud = await startAws(scope)
  const instance = await cloud.addInstance()
  cloud.launch(instance)
  const port = await freePort()
  const env = { pm2_lifecycle: { ready_url: `http://127.0.0.1:${port}/` } }
  const apps = [fixtureApp({ port, listenAfterMs: 4000 + 1000 * Math.random() }, { env })]
  const host = await startHost(scope, { instance, apps })
  const completion = await host.waitFor('the hook to complete', () => cloud.completions[0])
  return { 'App listening to completed launch hook': completion.at - host.events('listening')[0].at }
}

/** @param {import('../index.js').Options} options */
async function measureLifecycle({ quick }) {
  /** @type {Record<string, number[]>} */
  const timings = {}
  for (const scenario of [spotNotice, scaleIn, launch]) {
    for (let round = 0; round < (quick ? 1 : 7); round += 1) {
      const scope = createScope()
      const measured = await scenario(scope).finally(scope.close)
      for (const [name, ms] of Object.entries(measured)) (timings[name] ??= []).push(ms)
    }
  }
  printTimings(`Lifecycle delays (the drain stops ${WORKERS} workers that need ${STOP_MS / 1000} s each)`, timings)
}

module.exports = { measureLifecycle }
