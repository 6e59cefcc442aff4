'use strict'

const { Http1Connections } = require('./http1.js')
const { Http2Sessions } = require('./http2.js')
const { Streams } = require('./streams.js')

/**
 * What both protocols report to.
 * @typedef {object} Ledger
 * @property {InstanceType<typeof Streams>} streams
 * @property {() => void} onRequest
 * @property {(status: number) => void} onAnswer
 */

/** The requests and streams on the app's HTTP servers. */
class Traffic {
  streams = new Streams()
  #answered = 0
  #failed = 0

  /** @param {() => void} onRequest */
  constructor(onRequest) {
    /** @type {Ledger} */
    const ledger = {
      streams: this.streams,
      onRequest,
      onAnswer: (status) => {
        this.#answered++
        if (status >= 500) this.#failed++
      },
    }
    this.http1 = new Http1Connections(ledger)
    this.http2 = new Http2Sessions(ledger)
  }

  /** @param {import('node:net').Server} server */
  watch(server) {
    this.http1.watch(server)
    this.http2.watch(server)
  }

  count() {
    const requests = this.http1.countRequests() + this.http2.countRequests()
    return { requests, streams: this.streams.size, answered: this.#answered, failed: this.#failed }
  }

  /**
   * Has this share of the clients reconnect, which gives other workers a chance at them.
   * @param {number} share
   */
  retire(share) {
    // The random start gives a lone connection its fair chance, and picks other ones the next time.
    let owed = Math.random()
    const pick = () => {
      owed += share
      if (owed < 1) return false
      owed -= 1
      return true
    }
    this.http1.retire(pick)
    this.http2.retire(pick)
  }
}

module.exports = { Traffic }
