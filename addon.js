'use strict'

const { name } = require('./package.json')

// EX_CONFIG. The module's `stop_exit_codes` lists it, so PM2 does not restart in a loop.
const EXIT_NO_BINARY = 78

/**
 * One line for each place the generated loader looked. It chains its attempts as causes, the last one first.
 * @param {unknown} error
 * @returns {string[]}
 */
function attempts(error) {
  if (!(error instanceof Error)) return []
  const line = error.message.split('\n')[0].replace(/^Cannot find module '(.*)'$/, '$1: not found')
  return [...attempts(error.cause), line]
}

/** @param {unknown} error what the generated loader threw */
function explain(error) {
  // The outermost message is general advice, and no WASI build exists.
  const tried = attempts(/** @type {Error} */ (error).cause ?? error).filter((line) => !/\.wasi\.|-wasi:/.test(line))
  const cause = tried.every((line) => line.endsWith(': not found'))
    ? 'the tarball was packed on another platform, or npm skipped the optional platform package'
    : 'the binary is damaged, or was built for another C library or processor'
  return [
    `${name} cannot start: it has no native binary that loads on ${process.platform}-${process.arch}.`,
    `Tried, from ${__dirname}:`,
    ...tried.map((line) => `  ${line}`),
    `Likely cause: ${cause}.`,
    'To fix it, install again with optional dependencies allowed, or build on this kind of host: `npm pack` in a',
    `checkout (needs Rust), then \`pm2 install /full/path/${name}-VERSION.tgz\`.`,
  ].join('\n')
}

/**
 * Loads the native addon, or ends the process with one message that says what to do.
 * @param {number} [exitCode]
 * @returns {typeof import('./binding')}
 */
module.exports = function loadAddon(exitCode = EXIT_NO_BINARY) {
  try {
    return require('./binding.js')
  } catch (error) {
    console.error(explain(error))
    process.exit(exitCode)
  }
}
