'use strict'

// The last step of `npm start`: installs PM2_LIFECYCLE_TARBALL into the user's PM2 and prints its status.

const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { setTimeout: sleep } = require('node:timers/promises')
const { name } = require('../package.json')
const { ROOT, fail, run, succeeds } = require('./lib/run.js')

const START_TIMEOUT_MS = 30_000

/** The `pm2` on the user's own PATH, else the dev dependency. */
function findPm2() {
  // npm puts this directory first, and its `pm2` may be any of the three versions that the tests use.
  const ours = path.join(ROOT, 'node_modules/.bin')
  const theirs = (process.env.PATH ?? '')
    .split(path.delimiter)
    .filter((directory) => path.resolve(directory) !== ours)
    .map((directory) => path.resolve(directory, 'pm2'))
    .find((file) => fs.existsSync(file))
  return theirs ?? path.join(ROOT, 'node_modules/pm2/bin/pm2')
}

async function main() {
  const tarball = process.env.PM2_LIFECYCLE_TARBALL ?? fail('PM2_LIFECYCLE_TARBALL is not set. Run `npm start`.')
  const pm2 = findPm2()
  const pm2Home = process.env.PM2_HOME || path.join(os.homedir(), '.pm2')
  const cli = path.join(pm2Home, 'modules', name, 'node_modules/.bin/pm2-lifecycle')

  console.log(`Installing ${name} into ${pm2Home} with ${pm2}`)
  run(pm2, ['install', tarball])

  const deadline = Date.now() + START_TIMEOUT_MS
  while (!succeeds(cli, ['status'])) {
    if (Date.now() > deadline) fail(`The module does not answer. See why with: ${pm2} logs ${name} --nostream`)
    await sleep(250)
  }
  console.log()
  run(cli, ['status'])
  console.log(`\nStatus again:  ${cli} status\nTo remove it:  ${pm2} uninstall ${name}`)
}

main()
