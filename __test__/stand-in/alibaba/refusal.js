'use strict'

/** An error as Alibaba Cloud reports it. Callers are meant to go by the code: even throttling is a plain 400. */
class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} code
   * @param {string} message
   */
  constructor(status, code, message) {
    super(message)
    this.status = status
    this.code = code
  }
}

module.exports = { Refusal }
