'use strict'

// Load clients for HTTPS and HTTP/2. Like the rig's own, they never retry.

const { once } = require('node:events')
const http2 = require('node:http2')
const https = require('node:https')
const { text } = require('node:stream/consumers')
const { run } = require('../rig')

/** A key and a self-signed certificate for 127.0.0.1. */
async function createCertificate() {
  const { stdout } = await run('openssl', [
    ...'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -keyout -'.split(' '),
    ...'-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1'.split(' '),
  ])
  const split = stdout.indexOf('-----BEGIN CERTIFICATE-----')
  return { key: stdout.slice(0, split), cert: stdout.slice(split) }
}

const httpsClient = (ca) => (url, keepAlive) => {
  const agent = new https.Agent({ keepAlive, maxSockets: 1, ca })
  return {
    async get() {
      const [response] = await once(https.get(url, { agent }), 'response')
      await text(response)
      return { status: response.statusCode }
    },
    close: () => agent.destroy(),
  }
}

const http2Client = (ca) => (url, keepAlive) => {
  const { origin, pathname, search } = new URL(url)
  let session
  return {
    async get() {
      // A session's error also fails its streams, where it is counted.
      if (!session || session.closed || session.destroyed) session = http2.connect(origin, { ca }).on('error', () => {})
      const stream = session.request({ ':path': pathname + search })
      let status
      stream.on('response', (headers) => (status = headers[':status']))
      const body = await text(stream)
      if (!keepAlive) session.close()
      if (!body) throw new Error('the stream ended without an answer')
      return { status }
    },
    close: () => session?.destroy(),
  }
}

module.exports = { createCertificate, http2Client, httpsClient }
