'use strict'

const diagnostics = require('node:diagnostics_channel')

/**
 * Node sets `parser` for as long as a socket speaks HTTP/1, and `_parent` on a TLS socket to the TCP socket below it.
 * @typedef {import('node:net').Socket & { parser?: unknown, _parent?: Socket }} Socket
 * @typedef {import('node:http').ServerResponse} Response
 * @typedef {{ socket: Socket, request: import('node:http').IncomingMessage, response: Response }} Exchange
 *
 * @typedef {object} Connection
 * @property {number} openedAt
 * @property {boolean} awaitsTls
 * @property {Response | null} response the latest unfinished one; pipelined responses finish in order
 * @property {number} bytesAnswered anything read beyond this starts a request or a TLS handshake
 * @property {number | null} idleSince
 */

/** The HTTP/1 connections of the app's servers, and those still in their TLS handshake. */
class Http1Connections {
  /** @type {Map<Socket, Connection>} */
  #connections = new Map()
  #keepAlive = true
  // Unlike the 'request' event, this also reports requests that go to 'checkContinue' or that Node answers itself.
  #requests = diagnostics.channel('http.server.request.start')

  constructor() {
    this.#requests.subscribe((exchange) => this.#begin(/** @type {Exchange} */ (exchange)))
  }

  /** @param {import('node:net').Server} server */
  watch(server) {
    server.on('connection', (socket) => {
      this.#track(socket).awaitsTls = 'setSecureContext' in server
    })
    server.on('secureConnection', (/** @type {Socket} */ socket) => {
      if (socket._parent) this.#connections.delete(socket._parent)
      this.#track(socket)
    })
  }

  /** Makes each connection's next response its last, so that the client reconnects and no request meets a close. */
  endKeepAlive() {
    this.#keepAlive = false
    for (const { response } of this.#connections.values()) {
      if (response) closeAfter(response)
    }
  }

  /**
   * Closes the connections that every call for `idleMs` has found idle.
   * @param {import('./patience.js').Patience} patience
   * @returns {number} how many are still open
   */
  closeIdle({ idleMs, firstRequestMs }) {
    const now = performance.now()
    for (const [socket, connection] of this.#connections) {
      if (!socket.parser && !connection.awaitsTls) {
        // HTTP/2, or upgraded to a protocol such as WebSocket that only the app can end properly.
        this.#connections.delete(socket)
      } else if (!connection.response && socket.bytesRead === connection.bytesAnswered) {
        connection.idleSince ??= now
        const awaitsFirstRequest = connection.bytesAnswered === 0 && now - connection.openedAt < firstRequestMs
        if (now - connection.idleSince >= idleMs && !awaitsFirstRequest) socket.destroy()
      }
    }
    return this.#connections.size
  }

  /** @param {Socket} socket */
  #track(socket) {
    let connection = this.#connections.get(socket)
    if (!connection) {
      connection = { openedAt: performance.now(), awaitsTls: false, response: null, bytesAnswered: 0, idleSince: null }
      this.#connections.set(socket, connection)
      socket.on('close', () => this.#connections.delete(socket))
    }
    return connection
  }

  /** @param {Exchange} exchange */
  #begin({ socket, request, response }) {
    const connection = this.#track(socket)
    connection.response = response
    if (!this.#keepAlive) closeAfter(response)

    const finish = () => {
      if (connection.response !== response) return
      connection.response = null
      connection.bytesAnswered = socket.bytesRead
      connection.idleSince = null
    }
    // An app can answer before the request's body has all arrived.
    response.on('finish', () => (request.complete ? finish() : request.on('end', finish)))
  }
}

/**
 * Sends `Connection: close`, even when the app sets that header itself, as proxies do.
 * @param {Response} response
 */
function closeAfter(response) {
  response.writeHead = new Proxy(response.writeHead, {
    apply(writeHead, self, args) {
      response.shouldKeepAlive = false
      if (response.hasHeader('connection')) response.setHeader('Connection', 'close')
      return Reflect.apply(writeHead, self, args.map(withConnectionClose))
    },
  })
}

/**
 * @param {unknown} argument of `writeHead`: a status, its text, or headers as an object or as a flat list
 * @returns {unknown}
 */
function withConnectionClose(argument) {
  if (typeof argument !== 'object' || argument === null) return argument
  const isConnection = (/** @type {unknown} */ name) => String(name).toLowerCase() === 'connection'
  if (Array.isArray(argument)) {
    return argument.map((item, index) => (index % 2 === 1 && isConnection(argument[index - 1]) ? 'close' : item))
  }
  const headers = Object.entries(argument)
  return Object.fromEntries(headers.map(([name, value]) => [name, isConnection(name) ? 'close' : value]))
}

module.exports = { Http1Connections }
