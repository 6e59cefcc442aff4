'use strict'

// A Fastify app with the usual shutdown handler. Once it is closing, Fastify answers 503.

const { setTimeout: sleep } = require('node:timers/promises')
const fastify = require('fastify')
const { behaviour, identity, record } = require('./fixture.js')

const app = fastify()
app.get('/', (request) => sleep(Number(request.query.ms), identity))
app.addHook('onClose', async () => record('closed'))
app.listen({ port: behaviour.port, host: '127.0.0.1' }).then(() => record('listening'))

process.on('SIGINT', async () => {
  await app.close()
  process.exit(0)
})
