'use strict'

const childProcess = require('node:child_process')
const fs = require('node:fs')

/**
 * @typedef {{ code: number | null, signal: string | null, stdout: string, stderr: string }} Outcome
 * @typedef {{ env?: NodeJS.ProcessEnv, cwd?: string, input?: string, timeoutMs?: number, check?: boolean }} RunOptions
 */

const HAS_PROC = fs.existsSync('/proc/self')

/**
 * Starts a program. `output` fills as it prints.
 * @param {string} command
 * @param {string[]} args
 * @param {RunOptions} [options]
 */
function spawn(command, args, { env, cwd, input = '', timeoutMs = 600_000 } = {}) {
  const child = childProcess.spawn(command, args, { env, cwd, timeout: timeoutMs, killSignal: 'SIGKILL' })
  const output = { stdout: '', stderr: '' }
  child.stdout.setEncoding('utf8').on('data', (text) => (output.stdout += text))
  child.stderr.setEncoding('utf8').on('data', (text) => (output.stderr += text))
  // A program may exit without reading its input.
  child.stdin.on('error', () => {}).end(input)
  /** @type {Promise<Outcome>} */
  const done = new Promise((resolve, reject) => {
    child.on('error', reject).on('close', (code, signal) => resolve({ code, signal, ...output }))
  })
  return { child, output, done }
}

/**
 * Runs a program to its end, and throws if it fails, unless `check` is false.
 * @param {string} command
 * @param {string[]} args
 * @param {RunOptions} [options]
 */
async function run(command, args, options = {}) {
  const outcome = await spawn(command, args, options).done
  if (outcome.code !== 0 && options.check !== false) {
    const ending = outcome.signal ?? `code ${outcome.code}`
    throw new Error(`${command} ${args.join(' ')} ended with ${ending}\n${outcome.stdout}${outcome.stderr}`)
  }
  return outcome
}

/**
 * A zombie counts as dead: in a container nothing may ever reap it.
 * @param {number} pid
 */
function isAlive(pid) {
  if (!(pid > 0)) return false
  try {
    return HAS_PROC ? !/\) [ZX] /.test(fs.readFileSync(`/proc/${pid}/stat`, 'latin1')) : process.kill(pid, 0)
  } catch {
    return false
  }
}

/**
 * The processes that inherited a variable, however far they have detached from their parent.
 * @param {string} variable as NAME=value
 */
function pidsWith(variable) {
  if (!HAS_PROC) {
    const lines = childProcess.execFileSync('ps', ['-axEww', '-o', 'pid=,command='], { maxBuffer: Infinity })
    return String(lines)
      .split('\n')
      .filter((line) => line.split(' ').includes(variable))
      .map((line) => parseInt(line))
  }
  return fs
    .readdirSync('/proc')
    .map(Number)
    .filter((pid) => pid > 0 && environmentOf(pid).includes(variable))
}

/** @param {number} pid */
function environmentOf(pid) {
  try {
    return fs.readFileSync(`/proc/${pid}/environ`, 'utf8').split('\0')
  } catch {
    return []
  }
}

/**
 * Kills every process that inherited a variable. All are frozen first, so that none sees another die and reacts.
 * @param {string} variable as NAME=value
 */
function killAllWith(variable) {
  /** @type {Set<number>} */
  const frozen = new Set()
  for (let known = -1; known < frozen.size; ) {
    known = frozen.size
    for (const pid of pidsWith(variable)) {
      signalIfAlive(pid, 'SIGSTOP')
      frozen.add(pid)
    }
  }
  for (const pid of frozen) signalIfAlive(pid, 'SIGKILL')
  return [...frozen]
}

/**
 * @param {number} pid
 * @param {NodeJS.Signals} signal
 */
function signalIfAlive(pid, signal) {
  try {
    process.kill(pid, signal)
  } catch (error) {
    if (/** @type {NodeJS.ErrnoException} */ (error).code !== 'ESRCH') throw error
  }
}

module.exports = { isAlive, killAllWith, run, spawn }
