'use strict'

/** The clock of one lifecycle action. It never keeps the process alive. */
class Wait {
  /** @type {NodeJS.Timeout | undefined} */
  #timer
  #onExpiry
  #limit

  /**
   * @param {number} seconds
   * @param {() => void} onExpiry
   * @param {number} [limitSeconds] the longest that the whole wait can last, whatever restarts it
   */
  constructor(seconds, onExpiry, limitSeconds = Infinity) {
    this.#onExpiry = onExpiry
    this.#limit = Date.now() + limitSeconds * 1000
    this.restart(seconds)
  }

  /** @param {number} seconds counted from now */
  restart(seconds) {
    this.cancel()
    this.#timer = setTimeout(this.#onExpiry, Math.min(seconds * 1000, this.#limit - Date.now())).unref()
  }

  cancel() {
    clearTimeout(this.#timer)
  }
}

module.exports = { Wait }
