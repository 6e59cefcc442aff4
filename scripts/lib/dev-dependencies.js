'use strict'

const fs = require('node:fs')
const path = require('node:path')
const { ROOT, run } = require('./run.js')

/** @param {string} file relative to the checkout */
function readJson(file) {
  const absolute = path.join(ROOT, file)
  return fs.existsSync(absolute) ? JSON.parse(fs.readFileSync(absolute, 'utf8')) : undefined
}

/** Installs the dev dependencies, unless each is already there at its locked version. */
function installDevDependencies() {
  const { packages } = readJson('package-lock.json')
  const installed = Object.keys(packages[''].devDependencies)
    .map((name) => `node_modules/${name}`)
    .every((directory) => readJson(`${directory}/package.json`)?.version === packages[directory].version)
  // With scripts on, npm would run `prepare`, which calls this again.
  if (!installed) run('npm', ['ci', '--ignore-scripts', '--include=dev'], { stdio: ['ignore', 2, 2] })
}

module.exports = { installDevDependencies }
