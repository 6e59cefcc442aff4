'use strict'

// A worker whose signals follow the number in `file`, and which uses next to no CPU. It reports the number as the PM2
// custom metric `metric`. With `blocks` it holds up its event loop for that share of the time.

const fs = require('node:fs')
const { behaviour, record } = require('./fixture.js')

const PERIOD_MS = 100

const { file, metric, blocks } = behaviour
const read = () => JSON.parse(fs.readFileSync(file, 'utf8'))

setInterval(() => {
  // The message that @pm2/io sends.
  if (metric) process.send({ type: 'axm:monitor', data: { [metric]: { value: read(), type: 'metric', historic: true } } })
  if (blocks) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, read() * PERIOD_MS)
}, PERIOD_MS)
record('start')
