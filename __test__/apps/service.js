'use strict'

// The rig's configurable app; `rig/fixture-app.js` lists its options. `/?ms=300` waits and `/?burn=5` uses CPU.

const fs = require('node:fs')
const http = require('node:http')
const { behaviour, identity, record } = require('./fixture.js')

const DUTY_PERIOD_MS = 100

const { port, listenAfterMs = 0, crashAfterMs, stopMs, dutyFile, holdMb = 0 } = behaviour
const { onStop = stopMs === undefined ? 'default' : 'close' } = behaviour
const ownPort = behaviour.portPerInstance ? port + identity.instance : port

/** @param {number} ms */
function burn(ms) {
  const end = performance.now() + ms
  while (performance.now() < end);
}

function readDuty() {
  try {
    const duty = JSON.parse(fs.readFileSync(dutyFile, 'utf8'))
    return typeof duty === 'number' ? duty : (duty[identity.instance] ?? duty['*'] ?? 0)
  } catch {
    return 0
  }
}

const server = http.createServer((request, response) => {
  const query = new URL(request.url ?? '/', 'http://localhost').searchParams
  burn(Number(query.get('burn')))
  setTimeout(() => response.end(JSON.stringify(identity)), Number(query.get('ms')))
})

function exitAfterCleanUp() {
  setTimeout(() => {
    record('exit')
    process.exit(0)
  }, stopMs ?? 0)
}

function handleStopSignal() {
  record('signal')
  if (onStop === 'close') server.close(exitAfterCleanUp)
}

if (onStop !== 'default') process.on('SIGINT', handleStopSignal).on('SIGTERM', handleStopSignal)
if (port) setTimeout(() => server.listen(ownPort, '127.0.0.1', () => record('listening')), listenAfterMs)
if (crashAfterMs !== undefined) setTimeout(() => process.exit(1), crashAfterMs)
if (dutyFile) setInterval(() => burn(readDuty() * DUTY_PERIOD_MS), DUTY_PERIOD_MS)

// The timer keeps both the process and the memory alive.
const ballast = Buffer.alloc(holdMb * 2 ** 20, 1)
setInterval(() => ballast.length, 60_000)
record('start')
