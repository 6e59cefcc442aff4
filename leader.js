'use strict'

// Lets an app ask the module on this host who leads, and run a function once per fleet. Loads no addon.

const { randomUUID } = require('node:crypto')
const fs = require('node:fs')
const net = require('node:net')
const os = require('node:os')
const path = require('node:path')
const { setTimeout: sleep } = require('node:timers/promises')

const MINUTE_MS = 60_000
// Every `pm2 set` restarts the module, and its socket is away for a second or two.
const RESTART_WAIT_MS = 5000
const RETRY_PAUSE_MS = 100
const MAX_DROPPED_CALLS = 5
const LEADER_TIMEOUT_MS = 30_000
// A follower is answered only after up to 5 x takeover_seconds, a setting that this side cannot see.
const BEGIN_RUN_TIMEOUT_MS = 60 * MINUTE_MS

const NOT_LISTENING = new Set(['ENOENT', 'ECONNREFUSED', 'EAGAIN'])
const DROPPED = new Set(['ECONNRESET', 'EPIPE'])
// A time with no offset would name a different instant on hosts in different zones.
const RFC_3339 = /^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)$/i

/** @type {typeof import('./leader').isLeader} */
async function isLeader() {
  const leader = await callAgent({ command: 'leader' }, LEADER_TIMEOUT_MS)
  if (typeof leader.is_leader !== 'boolean') {
    throw new Error(`pm2-lifecycle-rs could not tell who leads: ${leader.reason}`)
  }
  return leader.is_leader
}

/** @type {typeof import('./leader').runOnLeader} */
async function runOnLeader(name, fn, options = {}) {
  if (typeof name !== 'string' || name.trim() === '') throw new TypeError('name must be a non-empty string')
  if (typeof fn !== 'function') throw new TypeError('fn must be a function')
  const slot = options.slot === undefined ? nearestMinute() : parseSlot(options.slot)

  // The id tells a call that is sent again, which keeps its grant, from a second call, which gets none.
  const request = { command: 'begin_run', name, slot, pid: process.pid, request_id: randomUUID() }
  const grant = await callAgent(request, BEGIN_RUN_TIMEOUT_MS)
  if (grant.run !== true) return { ran: false, slot, reason: grant.reason }

  let exitCode = 1
  try {
    const value = await fn(slot)
    exitCode = 0
    return { ran: true, slot, value }
  } finally {
    await recordResult(grant.result_file, exitCode)
  }
}

function nearestMinute() {
  return formatInstant(Math.round(Date.now() / MINUTE_MS) * MINUTE_MS)
}

/** @param {unknown} slot */
function parseSlot(slot) {
  let milliseconds = NaN
  if (slot instanceof Date) milliseconds = slot.getTime()
  if (typeof slot === 'string' && RFC_3339.test(slot)) milliseconds = Date.parse(slot)
  if (Number.isNaN(milliseconds)) {
    throw new TypeError(`slot must be a Date or an RFC 3339 time such as 2026-01-31T09:00:00Z, not ${String(slot)}`)
  }
  return formatInstant(milliseconds)
}

/**
 * RFC 3339 in UTC, to the second.
 * @param {number} milliseconds
 */
function formatInstant(milliseconds) {
  return new Date(milliseconds).toISOString().replace(/\.\d+Z$/, 'Z')
}

/**
 * A file keeps the result even while the module restarts, and the socket works on a full disk.
 * @param {string} resultFile
 * @param {number} exitCode
 */
async function recordResult(resultFile, exitCode) {
  const result = { version: 1, exit_code: exitCode, ended_at: new Date().toISOString() }
  const partialFile = `${resultFile}.partial`
  try {
    fs.writeFileSync(partialFile, JSON.stringify(result), { mode: 0o600 })
    fs.renameSync(partialFile, resultFile)
  } catch (error) {
    const request = { command: 'end_run', result_file: resultFile, ending: result }
    // The work is done, so its outcome must reach the caller whatever happened to the record.
    await callAgent(request, LEADER_TIMEOUT_MS).catch(() => {
      process.emitWarning(`pm2-lifecycle-rs could not record the end of a run: ${String(error)}`)
    })
  }
}

/**
 * @param {object} request
 * @param {number} timeoutMs
 * @returns {Promise<any>} the reply's `result`
 */
async function callAgent(request, timeoutMs) {
  const pm2Home = process.env.PM2_HOME || path.join(os.homedir(), '.pm2')
  const socketPath = path.join(pm2Home, 'pm2-lifecycle-rs', 'agent.sock')
  const reply = await exchangeAcrossRestarts(socketPath, request, timeoutMs).catch((cause) => {
    const advice = 'Is the module running, as this user and in this PM2_HOME?'
    throw new Error(`cannot reach pm2-lifecycle-rs at ${socketPath}: ${cause.message}. ${advice}`, { cause })
  })
  if (reply.error !== undefined) throw new Error(`pm2-lifecycle-rs refused the call: ${reply.error}`)
  return reply.result
}

/**
 * @param {string} socketPath
 * @param {object} request
 * @param {number} timeoutMs
 * @returns {Promise<{ result?: unknown, error?: string }>}
 */
async function exchangeAcrossRestarts(socketPath, request, timeoutMs) {
  let giveUpAt = performance.now() + RESTART_WAIT_MS
  let droppedCalls = 0
  for (;;) {
    try {
      return JSON.parse(await exchangeLine(socketPath, JSON.stringify(request), timeoutMs))
    } catch (error) {
      const code = /** @type {NodeJS.ErrnoException} */ (error).code ?? ''
      const mayBeRestarting = NOT_LISTENING.has(code) && fs.existsSync(path.dirname(socketPath))
      if (DROPPED.has(code) && ++droppedCalls < MAX_DROPPED_CALLS) giveUpAt = performance.now() + RESTART_WAIT_MS
      else if (!mayBeRestarting || performance.now() >= giveUpAt) throw error
    }
    await sleep(RETRY_PAUSE_MS)
  }
}

/**
 * @param {string} socketPath
 * @param {string} line
 * @param {number} timeoutMs
 * @returns {Promise<string>}
 */
function exchangeLine(socketPath, line, timeoutMs) {
  return new Promise((resolve, reject) => {
    let received = ''
    const socket = net.connect(socketPath).setEncoding('utf8')
    socket.setTimeout(timeoutMs, () => socket.destroy(new Error(`no answer within ${timeoutMs / 1000} s`)))
    socket.on('error', reject)
    socket.on('close', () => reject(Object.assign(new Error('closed before it answered'), { code: 'ECONNRESET' })))
    socket.on('data', (chunk) => {
      received += chunk
      if (!received.includes('\n')) return
      resolve(received.slice(0, received.indexOf('\n')))
      socket.destroy()
    })
    socket.write(`${line}\n`)
  })
}

module.exports = { isLeader, runOnLeader }
