'use strict'

// Runs the end-to-end tests, one file at a time. Arguments that end in .js choose the files;
// the others go to `node --test`.

const fs = require('node:fs')
const path = require('node:path')
const { ROOT, run } = require('./lib/run.js')

const args = process.argv.slice(2)
const options = args.filter((arg) => !arg.endsWith('.js'))
const chosen = args.filter((arg) => arg.endsWith('.js'))
const all = fs
  .readdirSync(path.join(ROOT, '__test__'))
  .filter((file) => file.endsWith('.test.js'))
  .map((file) => `__test__/${file}`)

const reporter = options.some((option) => option.startsWith('--test-reporter')) ? [] : ['--test-reporter=spec']
const files = chosen.length > 0 ? chosen : all
run(path.join(__dirname, 'loopback-only.sh'), [
  process.execPath,
  '--test',
  '--test-concurrency=1',
  ...reporter,
  ...options,
  ...files,
])
