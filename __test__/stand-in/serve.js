'use strict'

const { once } = require('node:events')
const http = require('node:http')
const { Readable, pipeline } = require('node:stream')
const { text } = require('node:stream/consumers')

/**
 * @typedef {{ method: string, url: URL, headers: http.IncomingHttpHeaders, body: string }} Request
 * @typedef {{ status: number, headers?: http.OutgoingHttpHeaders, body?: string | Readable } | 'hang' | 'cut'} Reply
 *   `hang` never answers, and `cut` drops the connection.
 */

/**
 * Serves on a free loopback port until the scope ends.
 * @param {import('../rig/scope.js').Scope} scope
 * @param {(request: Request) => Reply | Promise<Reply>} answer
 * @returns {Promise<string>} the base URL
 */
async function serve(scope, answer) {
  const server = http.createServer(async (request, response) => {
    // Tests kill clients in mid-request.
    const body = await text(request).catch(() => undefined)
    if (body === undefined) return
    // A client that takes this server for its proxy sends a whole URL.
    const url = new URL(request.url?.startsWith('/') ? `http://${request.headers.host}${request.url}` : String(request.url))
    const reply = await answer({ method: String(request.method), url, headers: request.headers, body })
    if (reply === 'hang') return
    if (reply === 'cut') return void request.socket.destroy()
    response.writeHead(reply.status, reply.headers)
    // A client may hang up on a long body.
    if (reply.body instanceof Readable) pipeline(reply.body, response, () => {})
    else response.end(reply.body)
  })
  server.keepAliveTimeout = 0
  await once(server.listen(0, '127.0.0.1'), 'listening')
  scope.after(() => {
    server.close()
    server.closeAllConnections()
  })
  return `http://127.0.0.1:${/** @type {import('node:net').AddressInfo} */ (server.address()).port}`
}

module.exports = { serve }
