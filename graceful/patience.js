'use strict'

const PM2_DEFAULT_KILL_TIMEOUT_MS = 1600

/**
 * How long a stopping worker waits for each thing.
 * @typedef {object} Patience
 * @property {number} totalMs until PM2 kills it
 * @property {number} handlerReserveMs the end of that time, which belongs to the app's own handlers
 * @property {number} idleMs for a client to reuse its connection
 * @property {number} firstRequestMs for a new connection's request. Clients expect a reused connection to fail now
 *   and then, but not a new one.
 */

/**
 * Call this late: a cluster worker gets its PM2 options only after preloads have run.
 * @returns {Patience}
 */
function readPatience() {
  const killTimeouts = [process.env.kill_timeout, process.env.PM2_KILL_TIMEOUT].map(Number)
  const totalMs = killTimeouts.find((ms) => ms > 0) ?? PM2_DEFAULT_KILL_TIMEOUT_MS
  return {
    totalMs,
    handlerReserveMs: Math.min(5000, totalMs / 4),
    idleMs: Math.min(500, totalMs / 4),
    firstRequestMs: Math.min(5000, totalMs / 2),
  }
}

module.exports = { readPatience }
