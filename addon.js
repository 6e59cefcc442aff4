'use strict'

// EX_CONFIG. The module's `stop_exit_codes` lists it, so PM2 does not restart in a loop.
const EXIT_NO_BINARY = 78

/**
 * Loads the native addon, or ends the process with one message that says what to do.
 * @param {number} [exitCode]
 * @returns {typeof import('./binding')}
 */
module.exports = function loadAddon(exitCode = EXIT_NO_BINARY) {
  try {
    return require('./binding.js')
  } catch {
    console.error(`pm2-lifecycle-rs has no native binary that loads on ${process.platform}-${process.arch}.`)
    process.exit(exitCode)
  }
}
