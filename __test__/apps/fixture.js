'use strict'

// What the fixture apps share: the behaviour that the test asked for, and a record that the test can read.

const fs = require('node:fs')

const behaviour = JSON.parse(process.env.FIXTURE_BEHAVIOUR ?? '{}')
const identity = { pid: process.pid, instance: Number(process.env.NODE_APP_INSTANCE) }

/** @param {string} event */
function record(event) {
  const file = process.env.FIXTURE_EVENTS
  if (file) fs.appendFileSync(file, `${JSON.stringify({ event, app: behaviour.name, ...identity, at: Date.now() })}\n`)
}

module.exports = { behaviour, identity, record }
