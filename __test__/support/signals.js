'use strict'

// What the tests of scaling on signals share.

const assert = require('node:assert/strict')
const fs = require('node:fs')
const path = require('node:path')
const { fixtureApp } = require('../rig')
const { serve } = require('../stand-in/serve.js')
const { startScalingHost } = require('./scaling.js')

/** The real thresholds, so that no step here is the CPU's. */
const CALM_CPU = { scale_cpu_threshold: 70, release_cpu_threshold: 30, warmup_seconds: 3 }

async function startSignalHost(t, { settings, ...options } = {}) {
  const host = await startScalingHost(t, { settings: { ...CALM_CPU, ...settings }, ...options })
  const gate = path.join(host.dir, 'gate')

  /** Waits until the app's entry in status matches, and returns it. */
  async function waitForApp(name, what, matches) {
    const find = ({ apps }) => apps.find((app) => app.name === name && matches(app))
    return find(await host.waitForStatus(`${name} ${what}`, find))
  }
  return Object.assign(host, {
    gate,
    openGate: () => fs.writeFileSync(gate, ''),
    waitForApp,
    /** `null` is a signal that cannot be read. */
    waitForReading: (name, reading, index = 0) =>
      waitForApp(name, `to read ${reading}`, ({ signals }) => signals[index].reading === reading),
    /** The ids of the jobs that consumers `took` or `did`, in order. */
    jobs: (verb) => host.events().flatMap(({ event }) => (event.startsWith(`${verb} `) ? [+event.split(' ')[1]] : [])),
  })
}

/** A fork-mode app that does nothing, and costs far less than Node. */
const idleApp = (name, autoscale, pm2Options) => ({
  name,
  script: '/bin/sleep',
  args: '600',
  exec_mode: 'fork',
  env: { pm2_autoscale: autoscale },
  ...pm2Options,
})

const appOf = (script) => (behaviour, autoscale, pm2Options) =>
  fixtureApp(behaviour, {
    script: path.join(__dirname, '../apps', script),
    pmx: false,
    exec_mode: 'fork',
    env: { pm2_autoscale: autoscale },
    ...pm2Options,
  })

const consumerApp = appOf('consumer.js')
const gaugeApp = appOf('gauge.js')

/** A server for `url` signals. A path answers with what `replies` holds under its name: a body, or a whole reply. */
async function startNumbers(scope, replies) {
  const requests = []
  const origin = await serve(scope, (request) => {
    requests.push(request)
    const reply = replies[request.url.pathname.slice(1)]
    return reply === 'hang' || reply?.status ? reply : { status: 200, body: String(reply) }
  })
  const signal = (name, keys) => ({ url: `${origin}/${name}`, per_worker: 10, ...keys })
  return { origin, replies, requests, signal }
}

const idsUpTo = (count) => Array.from({ length: count }, (_, id) => id)

/** Puts entries where BullMQ keeps the waiting jobs, for tests that need a backlog and no consumer. */
const pushBacklog = (redis, queue, count) => redis.cli('RPUSH', `bull:${queue}:wait`, ...idsUpTo(count).map(String))

/**
 * Takes `mail`, an idle consumer with a ceiling of 4, through a burst. `send` queues all the jobs that it is given.
 * The jobs wait at the gate, so the backlog lasts however slowly the workers start.
 */
async function assertFollowsBurst(t, host, { kind, send }) {
  const [first] = await host.waitForEvents('start')
  await host.waitForReading('mail', 0)
  // A fork-mode app is held while it warms up, since it may yet listen.
  await host.waitForApp('mail', 'to be warm', ({ cpu, code }) => cpu !== null && code !== 'warming_up')
  const ids = idsUpTo(40)
  await send(ids.map((id) => ({ id, ms: 50, gate: host.gate })))
  const sentAt = Date.now()

  const listed = async () => (await host.list()).filter(({ name }) => name === 'mail').length
  await host.waitFor('the ceiling', async () => (await listed()) === 4)
  const reactionMs = Date.now() - sentAt
  t.diagnostic(`at the ceiling after ${reactionMs} ms`)
  assert.ok(reactionMs <= 3000, `it reached the ceiling after ${reactionMs} ms`)
  await host.waitForWorkers('mail', 4)

  await host.waitFor('a job on every worker', () => host.jobs('took').length === 4)
  const { signal } = await host.waitForApp('mail', 'to name its signal', (app) => app.signal.reading === 40)
  assert.equal(signal.kind, kind)
  assert.match(signal.name, /mail/)

  host.openGate()
  await host.waitFor('every job', () => host.jobs('did').length >= ids.length)
  assert.equal((await host.waitForWorkers('mail', 1))[0].pid, first.pid)
  for (const verb of ['took', 'did']) {
    assert.deepEqual(
      host.jobs(verb).sort((a, b) => a - b),
      ids,
    )
  }
  assert.equal(host.events('start').length, 4)
}

module.exports = {
  assertFollowsBurst,
  consumerApp,
  gaugeApp,
  idleApp,
  idsUpTo,
  pushBacklog,
  startNumbers,
  startSignalHost,
}
