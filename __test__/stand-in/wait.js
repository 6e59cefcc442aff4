'use strict'

/** The clock of one lifecycle action. It never keeps the process alive. */
class Wait {
  /** @type {NodeJS.Timeout | undefined} */
  #timer
  #onExpiry

  /**
   * @param {number} seconds
   * @param {() => void} onExpiry
   */
  constructor(seconds, onExpiry) {
    this.#onExpiry = onExpiry
    this.restart(seconds)
  }

  /** @param {number} seconds counted from now */
  restart(seconds) {
    this.cancel()
    this.#timer = setTimeout(this.#onExpiry, seconds * 1000).unref()
  }

  cancel() {
    clearTimeout(this.#timer)
  }
}

module.exports = { Wait }
