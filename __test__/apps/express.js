'use strict'

// An Express app with the usual shutdown handler.

const express = require('express')
const { behaviour, identity, record } = require('./fixture.js')

const server = express()
  .get('/', (request, response) => setTimeout(() => response.json(identity), Number(request.query.ms)))
  .listen(behaviour.port, '127.0.0.1', () => record('listening'))

process.once('SIGINT', () => {
  server.close((error) => {
    record(error ? 'close failed' : 'closed')
    process.exit(0)
  })
})
