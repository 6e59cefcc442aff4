'use strict'

// An ordinary web app. It has no shutdown code and does not know about pm2-lifecycle-rs.

const { pbkdf2Sync } = require('node:crypto')
const http = require('node:http')

const server = http.createServer((request, response) => {
  switch (request.url) {
    case '/work': // Some tens of milliseconds of CPU: enough of these make the app grow.
      return response.end(`${pbkdf2Sync('password', 'salt', 50_000, 32, 'sha256').toString('hex')}\n`)
    case '/slow': // Long enough to be in flight when a worker is stopped.
      return setTimeout(() => response.end('done\n'), 300)
    default:
      return response.end(`ok from worker ${process.env.NODE_APP_INSTANCE}\n`)
  }
})

server.listen(Number(process.env.PORT ?? 3000), process.env.HOST)
