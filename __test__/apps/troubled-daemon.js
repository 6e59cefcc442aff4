'use strict'

// Loaded through NODE_OPTIONS. It lets `support/daemon.js` delay, count and alter the PM2 daemon's process lists.

const fs = require('node:fs')
const Module = require('node:module')
const path = require('node:path')

const inHome = (name) => path.join(process.env.HOME, name)

function trouble(God) {
  const list = God.getMonitorData
  God.getMonitorData = (argument, reply) => {
    const file = inHome('daemon-trouble.json')
    const { delayMs = 0, pids = {} } = fs.existsSync(file) ? JSON.parse(fs.readFileSync(file, 'utf8')) : {}
    fs.appendFileSync(inHome('daemon-lists'), '.')
    for (const { process: child } of Object.values(God.clusters_db)) if (child?.pid in pids) child.pid = pids[child.pid]
    list(argument, (error, entries) => {
      // A copy, so that a late list is also an old one.
      const copy = JSON.parse(JSON.stringify(entries))
      setTimeout(reply, delayMs, error, copy)
    })
  }
}

if (process.argv[1]?.endsWith('Daemon.js')) {
  const load = Module.prototype.require
  Module.prototype.require = function (request) {
    const exported = load.call(this, request)
    if (this.filename.endsWith('Daemon.js') && /\/God(\.js)?$/.test(request)) trouble(exported)
    return exported
  }
}
