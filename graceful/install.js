'use strict'

const cluster = require('node:cluster')
const { setImmediate: nextTurn, setTimeout: sleep } = require('node:timers/promises')
const { Http1Connections } = require('./http1.js')
const { Http2Sessions } = require('./http2.js')
const { readPatience } = require('./patience.js')
const { Servers } = require('./servers.js')
const { StopRequest } = require('./stop-request.js')

const SWEEP_MS = 25

/** Watches the app's servers, and holds PM2's stop back from the app until they are quiet. */
module.exports = function install() {
  const http1 = new Http1Connections()
  const http2 = new Http2Sessions()
  const stop = new StopRequest(goQuiet)
  const servers = new Servers((server) => {
    http1.watch(server)
    http2.watch(server)
    stop.listenForMessage()
  })

  async function goQuiet() {
    const startedAt = performance.now()
    const patience = readPatience()
    // The daemon may already have sent a cluster worker one more connection. It passes that on to another worker
    // only if this one lives to refuse it.
    const leastMs = Reflect.get(cluster, 'isWorker') && servers.anyListening() ? patience.idleMs : 0

    http1.endKeepAlive()
    await servers.acceptBacklog(patience.idleMs)
    for (;;) {
      servers.stopAccepting()
      const open = http1.closeIdle(patience) + http2.closeSettled(patience)
      const elapsedMs = performance.now() - startedAt
      if (open === 0 && elapsedMs >= leastMs) return
      if (elapsedMs >= patience.totalMs - (stop.appHandlesIt() ? patience.handlerReserveMs : 0)) return
      await sleep(SWEEP_MS)
      // Timers run before I/O: after a blocked event loop, a request that has arrived would still look like idleness.
      await nextTurn()
    }
  }
}
