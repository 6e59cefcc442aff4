'use strict'

// node scripts/with-tarball.js SCRIPT [ARG...]
// Builds and packs the module, then runs SCRIPT with PM2_LIFECYCLE_TARBALL naming the result.
// If that variable is already set, its tarball is used and nothing is built.

const { spawn } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const { name, version } = require('../package.json')
const { installDevDependencies } = require('./lib/dev-dependencies.js')
const { ROOT, run } = require('./lib/run.js')

function pack() {
  const destination = path.join(ROOT, '.cache')
  fs.mkdirSync(destination, { recursive: true })
  // Built here and not by `prepare`, so that the compiler's progress shows whatever npm's settings are.
  run(process.execPath, [path.join(__dirname, 'build.js')])
  run('npm', ['pack', '--ignore-scripts', '--loglevel=error', '--pack-destination', destination], {
    stdio: ['ignore', 'ignore', 'inherit'],
  })
  return path.join(destination, `${name}-${version}.tgz`)
}

installDevDependencies()
// PM2 resolves a relative path against the home directory.
process.env.PM2_LIFECYCLE_TARBALL = path.resolve(process.env.PM2_LIFECYCLE_TARBALL || pack())

const script = spawn(process.execPath, process.argv.slice(2), { stdio: 'inherit' })
script.on('exit', (status) => process.exit(status ?? 1))
// Stay until the script has cleaned up.
for (const signal of /** @type {const} */ (['SIGINT', 'SIGTERM'])) process.on(signal, () => script.kill(signal))
