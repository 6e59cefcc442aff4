'use strict'

const END_OF_HEADERS = '\r\n\r\n'
const SWITCHING = /^HTTP\/1\.[01] 101/
const OPCODE_CLOSE = 8

/** Follows what a server writes to a WebSocket, to know where its frames end (RFC 6455, section 5.2). */
class Frames {
  /** Whether a close frame may still be sent: the upgrade was not refused, and the app has sent none. */
  open = true
  /** @type {string | null} the HTTP response so far, until it is complete */
  #handshake
  /** @type {number[]} the bytes so far of a frame's header */
  #header = []
  #payloadLeft = 0

  /** @param {boolean} afterHandshake whether the first bytes are an HTTP/1 response */
  constructor(afterHandshake) {
    this.#handshake = afterHandshake ? '' : null
  }

  get atBoundary() {
    return this.#handshake === null && this.#header.length === 0 && this.#payloadLeft === 0
  }

  /**
   * Passes over bytes unseen, if they are all payload.
   * @param {number} length
   */
  skip(length) {
    if (length > this.#payloadLeft) return false
    this.#payloadLeft -= length
    return true
  }

  /**
   * Reads as far as the next boundary.
   * @param {Buffer} bytes
   * @param {number} offset
   * @returns {number} the offset reached
   */
  advance(bytes, offset) {
    if (!this.open) return bytes.length
    if (this.#handshake !== null) return this.#readHandshake(bytes, offset)
    do {
      if (this.#payloadLeft > 0) {
        const length = Math.min(this.#payloadLeft, bytes.length - offset)
        this.#payloadLeft -= length
        offset += length
      } else {
        this.#readHeader(bytes[offset++])
      }
    } while (offset < bytes.length && !this.atBoundary)
    return offset
  }

  /**
   * @param {Buffer} bytes
   * @param {number} offset
   */
  #readHandshake(bytes, offset) {
    const earlier = this.#handshake ?? ''
    const text = earlier + bytes.toString('latin1', offset)
    const end = text.indexOf(END_OF_HEADERS)
    this.#handshake = end < 0 ? text : null
    if (end < 0) return bytes.length
    this.open = SWITCHING.test(text)
    return offset + end + END_OF_HEADERS.length - earlier.length
  }

  /** @param {number} byte */
  #readHeader(byte) {
    const header = this.#header
    if (header.push(byte) < 2) return
    const shortLength = header[1] & 0x7f
    const lengthBytes = shortLength === 127 ? 8 : shortLength === 126 ? 2 : 0
    if (header.length < 2 + lengthBytes) return
    // A server's frames have no mask.
    this.#payloadLeft = lengthBytes ? header.slice(2).reduce((length, next) => length * 256 + next) : shortLength
    if ((header[0] & 0x0f) === OPCODE_CLOSE) this.open = false
    header.length = 0
  }
}

module.exports = { Frames }
