'use strict'

// What the tests of the vendors' documented behaviour share.

const { once } = require('node:events')
const net = require('node:net')

/** One of doctor's findings, if it has it. */
async function findingOf(host, code) {
  const { findings } = JSON.parse((await host.cli(['doctor', '--json'])).stdout)
  return findings.find((finding) => finding.code === code)
}

/** Opens a request that never ends, so that a drain waits for as long as its deadline allows. */
async function holdConnection(scope, port) {
  const socket = net.connect(port, '127.0.0.1').on('error', () => {})
  scope.after(() => socket.destroy())
  await once(socket, 'connect')
  socket.write('GET /?ms=600000 HTTP/1.1\r\nHost: localhost\r\n\r\n')
}

/** What `iam-policy` prints on this host. */
async function printedPolicy(host, ...flags) {
  return JSON.parse((await host.cli(['iam-policy', ...flags])).stdout)
}

module.exports = { findingOf, holdConnection, printedPolicy }
