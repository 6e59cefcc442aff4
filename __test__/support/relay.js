'use strict'

const { once } = require('node:events')
const net = require('node:net')

/**
 * A TCP proxy to a loopback port, which can lose replies. Every request reaches the server. `fateOf`, which a test may
 * replace, sees its bytes and says what becomes of the reply: `cut` drops the connection in its place, and `hold`
 * silences the connection for good.
 */
async function startRelay(scope, port) {
  const clients = new Set()
  const relay = {
    port: 0,
    fateOf: () => 'pass',
    lostReplies: 0,
    openConnections: () => clients.size,
    /** The same address, through this relay. */
    via: (url) => url.replace(`127.0.0.1:${port}`, `127.0.0.1:${relay.port}`),
  }
  const server = net.createServer({ noDelay: true }, (client) => {
    const upstream = net.connect({ port, host: '127.0.0.1', noDelay: true })
    let fate = 'pass'
    clients.add(client)
    client.on('data', (request) => {
      if (fate === 'pass') fate = relay.fateOf(request.toString('latin1'))
      upstream.write(request)
    })
    upstream.on('data', (reply) => {
      if (fate === 'pass') return void client.write(reply)
      relay.lostReplies += 1
      if (fate === 'cut') client.destroy()
    })
    client.on('error', () => {})
    client.on('close', () => clients.delete(client) && upstream.destroy())
    upstream.on('error', () => {})
    upstream.on('close', () => client.end())
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  relay.port = server.address().port
  scope.after(() => {
    server.close()
    for (const client of clients) client.destroy()
  })
  return relay
}

module.exports = { startRelay }
