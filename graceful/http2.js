'use strict'

/**
 * @typedef {object} Activity
 * @property {number} openedAt
 * @property {boolean} used
 * @property {number} streams how many are open
 * @property {boolean} changed whether one has opened or closed since the last sweep
 * @property {number | null} firstSweepAt
 */

/** The sessions of the app's HTTP/2 servers. */
class Http2Sessions {
  /** @type {Map<import('node:http2').ServerHttp2Session, Activity>} */
  #sessions = new Map()

  /** @param {import('node:net').Server} server */
  watch(server) {
    server.on('session', (/** @type {import('node:http2').ServerHttp2Session} */ session) => {
      /** @type {Activity} */
      const activity = { openedAt: performance.now(), used: false, streams: 0, changed: true, firstSweepAt: null }
      const count = (/** @type {number} */ step) => {
        activity.streams += step
        activity.changed = true
      }
      this.#sessions.set(session, activity)
      session.on('close', () => this.#sessions.delete(session))
      session.on('stream', (stream) => {
        activity.used = true
        count(1)
        stream.on('close', () => count(-1))
      })
    })
  }

  /**
   * Sends GOAWAY, which lets open streams finish. Node refuses a stream that crosses it on the wire, even after the
   * advance GOAWAY that RFC 9113 suggests, and not every client retries. So it goes while the client is waiting for
   * its answers, or after `idleMs` to a session that is idle or never pauses.
   * @param {import('./patience.js').Patience} patience
   * @returns {number} how many sessions are still open
   */
  closeSettled({ idleMs, firstRequestMs }) {
    const now = performance.now()
    for (const [session, activity] of this.#sessions) {
      if (!activity.used && now - activity.openedAt < firstRequestMs) continue
      const clientWaits = activity.firstSweepAt !== null && activity.streams > 0 && !activity.changed
      activity.firstSweepAt ??= now
      activity.changed = false
      if (clientWaits || now - activity.firstSweepAt >= idleMs) session.close()
    }
    return this.#sessions.size
  }
}

module.exports = { Http2Sessions }
