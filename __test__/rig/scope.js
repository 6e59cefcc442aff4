'use strict'

/**
 * Whatever owns a host, server or load and ends it afterwards. A `node:test` context is one.
 * @typedef {{ after(cleanUp: () => unknown): void }} Scope
 */

/** A scope for code outside a test. `close` runs the clean-ups, newest first. */
function createScope() {
  /** @type {Array<() => unknown>} */
  const cleanUps = []
  return {
    /** @param {() => unknown} cleanUp */
    after(cleanUp) {
      cleanUps.unshift(cleanUp)
    },
    async close() {
      for (const cleanUp of cleanUps.splice(0)) await cleanUp()
    },
  }
}

module.exports = { createScope }
