'use strict'

// Lets a worker finish its HTTP requests when PM2 stops it, and reports on it to the module. See docs/preload.md.

const { isMainThread } = require('node:worker_threads')

// An app may both preload this file and require it, from two copies of the package.
const INSTALLED = Symbol.for('pm2-lifecycle-rs/graceful')

// Worker threads and forked children inherit `-r`.
if (isMainThread && !Reflect.has(process, INSTALLED)) {
  Reflect.defineProperty(process, INSTALLED, { value: true })
  if (require('./graceful/family.js').isTheWorker()) require('./graceful/install.js')()
}
