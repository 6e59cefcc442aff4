'use strict'

// Lets a worker finish its HTTP requests when PM2 stops it. See docs/draining.md.

const { isMainThread } = require('node:worker_threads')

// An app may both preload this file and require it, from two copies of the package.
const INSTALLED = Symbol.for('pm2-lifecycle-rs/graceful')

// Worker threads inherit `-r`, but signals reach only the main thread.
if (isMainThread && !Reflect.has(process, INSTALLED)) {
  Reflect.defineProperty(process, INSTALLED, { value: true })
  require('./graceful/install.js')()
}
