'use strict'

const net = require('node:net')
const { setImmediate: nextTurn } = require('node:timers/promises')

/** @typedef {net.Server & { _handle?: { close(): void } | null }} Server */

/** The app's HTTP, HTTPS and HTTP/2 servers. */
class Servers {
  /** @type {Set<Server>} */
  #accepting = new Set()
  #accepted = 0

  /** @param {(server: net.Server) => void} onServer called once for each server, before it first listens */
  constructor(onServer) {
    const known = new WeakSet()
    const adopt = (/** @type {Server} */ server) => {
      if (known.has(server) || !speaksHttp(server)) return
      known.add(server)
      server.on('listening', () => this.#accepting.add(server))
      server.on('close', () => this.#accepting.delete(server))
      server.on('connection', () => this.#accepted++)
      onServer(server)
    }

    net.Server.prototype.listen = new Proxy(net.Server.prototype.listen, {
      apply(listen, server, args) {
        adopt(server)
        return Reflect.apply(listen, server, args)
      },
    })
  }

  anyListening() {
    return this.#accepting.size > 0
  }

  /**
   * Takes the connections that the kernel has queued, since closing the port would reset them.
   * @param {number} limitMs
   */
  async acceptBacklog(limitMs) {
    const deadline = performance.now() + limitMs
    // A signal arrives in the middle of a turn, and only a whole turn shows that the queue is empty.
    await nextTurn()
    let before
    do {
      before = this.#accepted
      await nextTurn()
    } while (this.#accepted > before && performance.now() < deadline)
  }

  stopAccepting() {
    for (const server of this.#accepting) releasePort(server)
    this.#accepting.clear()
  }
}

/**
 * Of Node's servers, only the three HTTP kinds have `setTimeout`. Asking spares every app from loading `node:http2`.
 * @param {net.Server} server
 */
function speaksHttp(server) {
  return 'setTimeout' in server
}

/**
 * Closes the listening socket and leaves a placeholder for it. With `server.close()`, idle connections would be cut at
 * once, 'close' would fire early, and the app's own `close()` would fail with ERR_SERVER_NOT_RUNNING.
 * @param {Server} server
 */
function releasePort(server) {
  if (!server._handle) return
  const address = server.address()
  const placeholder = { close() {}, ref() {}, unref() {} }
  if (typeof address === 'object') {
    Object.assign(placeholder, { getsockname: (/** @type {object} */ out) => void Object.assign(out, address) })
  }
  server._handle.close()
  server._handle = placeholder
}

module.exports = { Servers }
