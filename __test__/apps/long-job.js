'use strict'

// Worker 1 starts a job through runOnLeader, and ends it when the file `gate` appears in its home.

const fs = require('node:fs')
const { setTimeout: sleep } = require('node:timers/promises')
const { runOnLeader } = require('../../leader.js')

async function waitAtGate() {
  while (!fs.existsSync(`${process.env.HOME}/gate`)) await sleep(100)
}

if (process.env.NODE_APP_INSTANCE === '1') void runOnLeader('long-job', waitAtGate)
setInterval(() => {}, 60_000)
