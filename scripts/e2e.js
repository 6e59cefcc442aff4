'use strict'

// Runs the end-to-end tests, one file at a time. Arguments that end in .js choose the files, `--core` keeps
// the tests with [core] in their title, and the others go to `node --test`.

const fs = require('node:fs')
const path = require('node:path')
const { ROOT, fail, run } = require('./lib/run.js')

const args = process.argv.slice(2)
const options = args.filter((arg) => !arg.endsWith('.js') && arg !== '--core')
let files = args.filter((arg) => arg.endsWith('.js'))

if (files.length === 0) {
  const names = fs.readdirSync(path.join(ROOT, '__test__'))
  files = names.filter((name) => name.endsWith('.test.js')).map((name) => `__test__/${name}`)
}
if (args.includes('--core')) {
  files = files.filter((file) => fs.readFileSync(path.resolve(ROOT, file), 'utf8').includes('[core]'))
  options.push('--test-name-pattern=\\[core\\]')
}
if (!options.some((option) => option.startsWith('--test-reporter'))) options.push('--test-reporter=spec')

// Given no files, `node --test` would look for some by itself.
if (files.length === 0) fail('No test file matches.')

const command = [process.execPath, '--test', '--test-concurrency=1', ...options, ...files]
run(path.join(__dirname, 'loopback-only.sh'), command)
