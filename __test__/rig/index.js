'use strict'

// Real PM2 hosts on loopback, for the tests, the demo and the benchmark.

const { fixtureApp } = require('./fixture-app.js')
const { startHost } = require('./host.js')
const { freePort, get } = require('./http.js')
const { startLoad } = require('./load.js')
const { tarball } = require('./package.js')
const { isAlive, run } = require('./processes.js')
const { releasedTarball } = require('./released.js')
const { createScope } = require('./scope.js')
const { sleep, staysTrue, waitFor } = require('./wait.js')

/** The options of a test that mounts something or changes user. */
const NEEDS_ROOT = { skip: !process.env.RIG_PRIVATE_MOUNTS && 'needs root on Linux, and scripts/e2e.js' }

module.exports = {
  NEEDS_ROOT,
  createScope,
  fixtureApp,
  freePort,
  get,
  isAlive,
  releasedTarball,
  run,
  sleep,
  startHost,
  startLoad,
  staysTrue,
  tarball,
  waitFor,
}
