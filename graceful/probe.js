'use strict'

// Requests a path from this worker's own server. A request to the shared port could reach any worker.

const { once } = require('node:events')
const net = require('node:net')
const { OURS, portOf } = require('./servers.js')

const LOOPBACK = '127.0.0.1'
const DEFAULT_TIMEOUT_MS = 5000
const HEADERS = { 'user-agent': 'pm2-lifecycle-rs' }

/** @typedef {{ path: string, port?: number | null, host?: string | null, timeout_ms?: number }} Probe */

/**
 * Asks the server on the probe's port. If there is none, as when the port is a proxy's, it asks each in turn until
 * one knows the path.
 * @param {net.Server[]} servers
 * @param {Probe} request
 * @returns {Promise<{ status: number } | { error: string }>}
 */
async function probe(servers, { path, port, host, timeout_ms }) {
  const timeoutMs = Number(timeout_ms) > 0 ? Number(timeout_ms) : DEFAULT_TIMEOUT_MS
  const signal = AbortSignal.timeout(Math.min(Math.ceil(timeoutMs), 2 ** 31 - 1))
  const named = port ? servers.filter((server) => portOf(server) === port) : []
  /** @type {{ status: number } | { error: string } | undefined} */
  let result
  for (const server of named.length > 0 ? named : servers) {
    try {
      const authority = host || ['localhost', portOf(server)].filter(Boolean).join(':')
      result = { status: await ask(server, { path, authority, signal }) }
      if (result.status !== 404) break
    } catch (error) {
      if (signal.aborted) return { error: `no answer in ${timeoutMs} ms` }
      result ??= { error: /** @type {Error} */ (error).message }
    }
  }
  return result ?? { error: 'no HTTP server is listening' }
}

/**
 * @param {net.Server} server
 * @param {{ path: string, authority: string, signal: AbortSignal }} target
 * @returns {Promise<number>} the status
 */
async function ask(server, { path, authority, signal }) {
  const isHttp2 = 'updateSettings' in server
  const isSecure = 'setSecureContext' in server
  const { hostname } = new URL(`http://${authority}`)
  const plain = await connectTo(server, signal)
  const socket = isSecure ? secure(plain, hostname, isHttp2) : plain
  const createConnection = () => socket

  return new Promise((resolve, reject) => {
    const cut = () => {
      reject(new Error('the connection closed with no answer'))
      signal.removeEventListener('abort', cut)
      socket.destroy()
    }
    signal.addEventListener('abort', cut)
    socket.on('error', reject).on('close', () => setImmediate(cut))
    try {
      if (isHttp2) {
        const session = require('node:http2').connect(`http${isSecure ? 's' : ''}://${authority}`, { createConnection })
        const stream = session.on('error', reject).request({ ':path': path, ':authority': authority, ...HEADERS })
        stream.on('response', (headers) => resolve(Number(headers[':status'])))
        stream.on('error', reject).on('close', () => session.close())
        stream.resume()
      } else {
        const headers = { host: authority, connection: 'close', ...HEADERS }
        const request = require('node:http').get({ path, headers, createConnection }, (response) => {
          resolve(Number(response.statusCode))
          response.on('error', reject).resume()
        })
        request.on('error', reject)
      }
    } catch (error) {
      reject(error)
      cut()
    }
  })
}

/**
 * The peer is this very process, so its certificate has nothing to prove.
 * @param {net.Socket} socket
 * @param {string} hostname
 * @param {boolean} isHttp2
 */
function secure(socket, hostname, isHttp2) {
  const servername = net.isIP(hostname) || hostname.startsWith('[') ? undefined : hostname
  const ALPNProtocols = [isHttp2 ? 'h2' : 'http/1.1']
  return require('node:tls').connect({ socket, servername, ALPNProtocols, rejectUnauthorized: false })
}

/**
 * Gives the server one real loopback connection, so that the app finds all that it expects of a socket.
 * @param {net.Server} server
 * @param {AbortSignal} signal
 * @returns {Promise<net.Socket>} the client's end
 */
async function connectTo(server, signal) {
  const door = Object.assign(net.createServer({ allowHalfOpen: Reflect.get(server, 'allowHalfOpen') }), { [OURS]: true })
  const client = new net.Socket().on('error', () => {})
  try {
    await once(door.listen({ host: LOOPBACK, port: 0, exclusive: true }), 'listening', { signal })
    door.on('connection', (socket) => {
      if (socket.remoteAddress !== LOOPBACK || socket.remotePort !== client.localPort) return socket.destroy()
      server.emit('connection', Object.assign(socket, { [OURS]: true, server }))
      door.emit('entered')
    })
    client.connect(Number(portOf(door)), LOOPBACK)
    await Promise.all([once(client, 'connect', { signal }), once(door, 'entered', { signal })])
    return client
  } catch (error) {
    client.destroy()
    throw error
  } finally {
    door.close()
  }
}

module.exports = { probe }
