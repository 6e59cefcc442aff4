'use strict'

const { Faults } = require('./faults.js')

/**
 * @typedef {object} Call
 * @property {string} action
 * @property {string} [caller]
 * @property {Record<string, string>} params
 * @property {number} at
 * @property {string} [error]
 * @property {boolean} [wasReadWhole] whether the caller took all of a `huge` reply
 *
 * @typedef {{ hook: string, instanceIds: string[], result?: string, at: number }} HookEvent
 */

/** What every stand-in cloud remembers for a test to inspect. */
class Ledger {
  /** @type {Call[]} every API call, refused ones too */
  calls = []
  /** @type {HookEvent[]} */
  completions = []
  /** @type {HookEvent[]} */
  heartbeats = []
  /** @type {HookEvent[]} actions that ran into their hook's timeout */
  expirations = []
  /** @type {Map<string, string>} the object store, by key */
  claims = new Map()
  faults = new Faults()

  /**
   * @param {string} action
   * @param {{ id: string }} [instance] only this instance's calls
   */
  callsTo(action, instance) {
    return this.calls.filter((call) => call.action === action && (!instance || call.caller === instance.id))
  }
}

module.exports = { Ledger }
