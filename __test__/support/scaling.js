'use strict'

const fs = require('node:fs')
const path = require('node:path')
const { fixtureApp, startHost, staysTrue } = require('../rig')

// Low thresholds let a worker count as busy on a fifth of a core, so that several fit on a small, shared machine.
const QUICK_SCALING = {
  scale_cpu_threshold: 8,
  release_cpu_threshold: 4,
  max_workers: 4,
  min_seconds_to_add_worker: 1,
  min_seconds_to_release_worker: 1,
  warmup_seconds: 2,
}
const BUSY = 0.25
// Growing takes three busy seconds and shrinking five calm ones.
const LONGER_THAN_A_DECISION_MS = 7000

/** The module never sees such a file half written. */
function replaceFile(file, text) {
  fs.writeFileSync(`${file}.new`, text)
  fs.renameSync(`${file}.new`, file)
}

/** A host that scales quickly, with what scaling tests need to drive and watch its apps. */
async function startScalingHost(t, { settings, ...options } = {}) {
  const host = await startHost(t, { settings: { ...QUICK_SCALING, ...settings }, ...options })
  const dutyFile = (name) => path.join(host.dir, `${name}.duty`)
  const appIn = (status, name) => status.apps.find((app) => app.name === name)

  return Object.assign(host, {
    /** An ecosystem entry whose workers each burn `duty` of a core. */
    app({ name = 'web', duty = 0, autoscale, ...behaviour } = {}, pm2Options = {}) {
      host.setDuty(name, duty)
      const env = autoscale && { pm2_autoscale: autoscale }
      return fixtureApp({ name, dutyFile: dutyFile(name), ...behaviour }, { pmx: false, env, ...pm2Options })
    },
    setDuty: (name, duty) => replaceFile(dutyFile(name), JSON.stringify(duty)),
    appStatus: async (name) => appIn(await host.status(), name),
    /** Waits until status gives this code as the reason for the app's size, and returns the app's entry. */
    async waitForCode(name, code) {
      return appIn(await host.waitForStatus(`${name} to be ${code}`, (now) => appIn(now, name)?.code === code), name)
    },
    /** Fails if any of these apps gains, loses or replaces a worker in the time that a decision takes. */
    async assertUntouched(...names) {
      const pids = async () => String((await host.list()).filter(({ name }) => names.includes(name)).map(({ pid }) => pid))
      const before = await pids()
      await staysTrue(`${names} keep their workers`, async () => (await pids()) === before, LONGER_THAN_A_DECISION_MS)
    },
  })
}

module.exports = { BUSY, LONGER_THAN_A_DECISION_MS, replaceFile, startScalingHost }
