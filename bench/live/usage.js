'use strict'

// What a process uses, from Linux's /proc.

const fs = require('node:fs')

// The kernel reports CPU time in hundredths of a second on every common architecture.
const MS_PER_TICK = 10

/**
 * CPU time so far, with that of ended threads and children.
 * @param {number} pid
 */
function cpuMs(pid) {
  const stat = fs.readFileSync(`/proc/${pid}/stat`, 'latin1')
  const afterName = stat.slice(stat.lastIndexOf(')') + 2).split(' ')
  return afterName.slice(11, 15).reduce((ms, ticks) => ms + Number(ticks) * MS_PER_TICK, 0)
}

/** @param {number} pid */
function footprint(pid) {
  const status = fs.readFileSync(`/proc/${pid}/status`, 'latin1')
  const field = (/** @type {string} */ name) => Number(status.match(new RegExp(`^${name}:\\s*(\\d+)`, 'm'))?.[1])
  return {
    privateMb: field('RssAnon') / 1024,
    residentMb: field('VmRSS') / 1024,
    threads: field('Threads'),
    openFiles: fs.readdirSync(`/proc/${pid}/fd`).length,
  }
}

module.exports = { cpuMs, footprint }
