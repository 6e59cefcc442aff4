'use strict'

const { ChildProcess } = require('node:child_process')
const { inContainer, option } = require('./pm2.js')

// The pid of the process in which the preload acts. Its descendants inherit the variable.
const OWNER = 'PM2_LIFECYCLE_PRELOAD_PID'
const PACKAGE_MANAGER = /[\\/](npm|npx|pnpm|yarn)(-cli)?(\.c?js)?$/

/** Whether this is the process that a stop is meant for, and not one that it has started. */
function isTheWorker() {
  // With NODE_OPTIONS, `npm start` loads the preload before the server does.
  if (inContainer && PACKAGE_MANAGER.test(option('pm_exec_path'))) return false
  const owner = process.env[OWNER]
  // An app that runs `pm2 start` passes the variable on to apps that are no children of its own.
  return !owner || (inContainer && owner !== String(process.ppid))
}

/** Marks this process's descendants as such. */
class Children {
  everStarted = false

  constructor() {
    process.env[OWNER] = String(process.pid)
    const prototype = /** @type {ChildProcess & { spawn: Function }} */ (ChildProcess.prototype)
    prototype.spawn = new Proxy(prototype.spawn, {
      apply: (spawn, child, args) => {
        this.everStarted = true
        markNode(args[0])
        return Reflect.apply(spawn, child, args)
      },
    })
  }
}

/**
 * `fork` passes `-r` on even to a child that is given an environment of its own.
 * @param {{ file?: string, envPairs?: string[] }} [options]
 */
function markNode({ file, envPairs } = {}) {
  if (file !== process.execPath || envPairs?.some((pair) => pair.startsWith(`${OWNER}=`))) return
  envPairs?.push(`${OWNER}=${process.pid}`)
}

module.exports = { Children, isTheWorker }
