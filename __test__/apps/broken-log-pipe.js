'use strict'

// A preload that leaves the module's standard output and error as pipes with no reader, so that writes fail.

const { execFileSync } = require('node:child_process')
const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')

if (process.env.name === 'pm2-lifecycle-rs') {
  const fifo = path.join(os.tmpdir(), `log-pipe-${process.pid}`)
  execFileSync('mkfifo', [fifo])
  const reader = fs.openSync(fifo, 'r+')
  for (const descriptor of [1, 2]) {
    fs.closeSync(descriptor)
    // A new file takes the lowest free descriptor.
    fs.openSync(fifo, 'w')
  }
  fs.closeSync(reader)
}
