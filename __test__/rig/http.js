'use strict'

const { randomInt } = require('node:crypto')
const http = require('node:http')
const net = require('node:net')

// Below the kernel's ephemeral range, so that no outgoing connection takes a port before its server starts.
const PORT_RANGE = { from: 10_000, to: 32_000 }

/** @type {Set<number>} */
const portsGivenOut = new Set()

/** @param {number} port */
function canListenOn(port) {
  return new Promise((resolve) => {
    const server = net.createServer().once('error', () => resolve(false))
    server.listen(port, '127.0.0.1', () => server.close(() => resolve(true)))
  })
}

/**
 * A loopback port that nothing listens on.
 * @param {number} [count] it is the first of this many in a row
 */
async function freePort(count = 1) {
  for (;;) {
    const first = randomInt(PORT_RANGE.from, PORT_RANGE.to)
    const ports = Array.from({ length: count }, (_, offset) => first + offset)
    if (ports.some((port) => portsGivenOut.has(port))) continue
    for (const port of ports) portsGivenOut.add(port)
    if ((await Promise.all(ports.map(canListenOn))).every(Boolean)) return first
  }
}

/** @param {string} url */
function assertLoopback(url) {
  if (!['127.0.0.1', 'localhost', '[::1]'].includes(new URL(url).hostname)) {
    throw new Error(`the rig talks only to loopback, not to ${url}`)
  }
}

/**
 * One request, on a connection of its own unless `options.agent` says otherwise. It is never retried.
 * @param {string} url
 * @param {http.RequestOptions} [options]
 * @returns {Promise<{ status: number | undefined, body: string, headers: http.IncomingHttpHeaders }>}
 */
function get(url, options) {
  assertLoopback(url)
  return new Promise((resolve, reject) => {
    const request = http.get(url, { agent: false, timeout: 30_000, ...options }, (response) => {
      let body = ''
      response.setEncoding('utf8')
      response.on('data', (chunk) => (body += chunk))
      response.on('end', () => resolve({ status: response.statusCode, body, headers: response.headers }))
      response.on('error', reject)
    })
    request.on('timeout', () => request.destroy(new Error('no reply in time')))
    request.on('error', reject)
  })
}

module.exports = { assertLoopback, freePort, get }
