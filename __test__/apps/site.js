'use strict'

// An app that tests deploy and make ill. `support/site.js` copies it into place, and lists its options and orders.

const fs = require('node:fs')
const http = require('node:http')
const path = require('node:path')
const { behaviour, identity, record } = require('./fixture.js')

const release = JSON.parse(fs.readFileSync(path.join(__dirname, 'release.json'), 'utf8'))
const { version, fault, bootMs = 0, blockMs = 0, stopMs, blocksOnStop } = release
const port = release.port ?? behaviour.port ?? process.env.PORT
const SATURATED_TURN_MS = 400
let isLive = true
let isSaturated = false

/** Holds the event loop, and uses no CPU. */
const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms)

function crash() {
  throw new Error(`release ${version} is broken`)
}

function saturate() {
  block(SATURATED_TURN_MS)
  if (isSaturated) setImmediate(saturate)
}

const ORDERS = {
  spin() {
    for (;;);
  },
  sleep: () => block(Infinity),
  fail: () => (isLive = false),
  recover: () => ([isLive, isSaturated] = [true, false]),
  saturate() {
    isSaturated = true
    saturate()
  },
  crash,
}

function statusOfWork() {
  if (fault === 'crashes_with_traffic') crash()
  if (fault === 'hangs_with_traffic') block(Infinity)
  return fault === 'fails_with_traffic' ? 500 : 200
}

const server = http.createServer((request, response) => {
  if (fault === 'hangs') block(Infinity)
  const status = request.url === '/health' ? (isLive ? 200 : 503) : statusOfWork()
  response.statusCode = fault === 'answers_500' ? 500 : status
  response.end(JSON.stringify({ ...identity, version, name: behaviour.name }))
})

process.on('SIGUSR2', () => {
  const order = fs.readFileSync(path.join(path.dirname(process.env.FIXTURE_EVENTS), `order.${process.pid}`), 'utf8')
  record(order)
  ORDERS[order]()
})

if (stopMs !== undefined) {
  process.on('SIGINT', () => {
    record('signal')
    if (blocksOnStop) block(stopMs)
    setTimeout(
      () => {
        record('exit')
        process.exit(0)
      },
      blocksOnStop ? 0 : stopMs,
    )
  })
}

if (release.needsDisk) fs.writeFileSync(path.join(process.env.PM2_HOME, `cache-${process.pid}`), Buffer.alloc(2 ** 20))
setInterval(() => {}, 60_000)
record('start')
console.log(`release ${version} starts`)
if (fault === 'crashes') crash()
block(blockMs)
if (port && fault !== 'never_listens') {
  setTimeout(() => server.listen(Number(port), '127.0.0.1', () => record('listening')), bootMs)
}
