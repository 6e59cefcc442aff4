'use strict'

// A real PM2 daemon whose process lists a test can slow down, count and alter.

const fs = require('node:fs')
const path = require('node:path')
const { replaceFile } = require('./scaling.js')

/** For the host's `env`. */
const TROUBLED_DAEMON = { NODE_OPTIONS: `--require "${require.resolve('../apps/troubled-daemon.js')}"` }

/** From now on each list takes `delayMs`, and shows the values of `pids` in place of its keys. */
const troubleDaemon = (host, trouble) => replaceFile(path.join(host.dir, 'daemon-trouble.json'), JSON.stringify(trouble))

const listsServed = (host) => fs.statSync(path.join(host.dir, 'daemon-lists')).size

/** The most memory that a process has held, in MB. */
const peakMb = (pid) => Number(fs.readFileSync(`/proc/${pid}/status`, 'utf8').match(/VmHWM:\s+(\d+)/)[1]) / 1024

module.exports = { TROUBLED_DAEMON, listsServed, peakMb, troubleDaemon }
