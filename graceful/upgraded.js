'use strict'

const { finished } = require('node:stream')
const { Frames } = require('./frames.js')

const CLOSE_SERVICE_RESTART = [0x88, 0x02, 0x03, 0xf4]
// For the client's own close frame, on which the app's library ends the connection.
const REPLY_MS = 1000

/** @typedef {import('node:stream').Duplex} Duplex */

/** A connection that has left HTTP. A WebSocket can be closed with code 1012, and any other is just ended. */
class Upgraded {
  #socket
  #write
  #frames
  #awaitsBoundary = false

  /**
   * @param {Duplex} socket or an HTTP/2 stream, before the app has written to it
   * @param {unknown} protocol that the client asked for
   * @param {{ afterHandshake: boolean }} options
   */
  constructor(socket, protocol, { afterHandshake }) {
    this.#socket = socket
    /** @type {(...args: any[]) => boolean} */
    this.#write = socket.write.bind(socket)
    this.#frames = /^websocket$/i.test(String(protocol)) ? new Frames(afterHandshake) : null
    // A proxy, or a library that streams its payloads, can be in the middle of a frame at any moment.
    if (this.#frames) socket.write = this.#follow.bind(this, this.#frames)
  }

  close() {
    if (!this.#frames) this.#finishWith([])
    else if (!this.#frames.open) return
    else if (this.#frames.atBoundary) this.#finishWith(CLOSE_SERVICE_RESTART)
    else this.#awaitsBoundary = true
  }

  closeNow() {
    if (this.#frames) this.close()
  }

  destroy() {
    this.#socket.destroy()
  }

  /**
   * @param {InstanceType<typeof Frames>} frames
   * @param {any} chunk
   * @param {any[]} rest the encoding and the callback
   */
  #follow(frames, chunk, ...rest) {
    const isText = typeof chunk === 'string'
    if (!frames.open || !(isText || chunk instanceof Uint8Array)) return this.#write(chunk, ...rest)
    const encoding = /** @type {BufferEncoding} */ (typeof rest[0] === 'string' ? rest[0] : 'utf8')
    if (!this.#awaitsBoundary && frames.skip(Buffer.byteLength(chunk, encoding))) return this.#write(chunk, ...rest)

    const bytes = isText ? Buffer.from(chunk, encoding) : Buffer.from(chunk.buffer, chunk.byteOffset, chunk.length)
    for (let offset = 0; offset < bytes.length; ) {
      offset = frames.advance(bytes, offset)
      if (this.#awaitsBoundary && frames.atBoundary && frames.open) {
        this.#write(bytes.subarray(0, offset))
        this.#finishWith(CLOSE_SERVICE_RESTART)
        return this.#write(bytes.subarray(offset), ...rest)
      }
    }
    return this.#write(chunk, ...rest)
  }

  /** @param {number[]} farewell the last bytes that the client gets */
  #finishWith(farewell) {
    const socket = this.#socket
    if (this.#frames) this.#frames.open = false
    if (!socket.writable) return
    const last = Buffer.from(farewell)
    discardAfter(socket, last)
    socket.on('error', () => {})
    this.#write(last, () => {
      // Input that is unread when a socket closes resets it, and the client may then lose what it has not read.
      socket.resume()
      setTimeout(() => hangUp(socket), last.length > 0 ? REPLY_MS : 0).unref()
    })
  }
}

/**
 * Drops whatever is written after `last`. It does so below the socket's buffer, so that an app which knows nothing of
 * the close still sees its writes queue up and complete.
 * @param {Duplex} socket
 * @param {Buffer} last
 */
function discardAfter(socket, last) {
  const { _write: write, _writev: writeMany } = socket
  let passed = false
  socket._write = (chunk, encoding, done) => {
    if (passed) return void setImmediate(done)
    passed = chunk === last
    write.call(socket, chunk, encoding, done)
  }
  if (!writeMany) return
  socket._writev = (entries, done) => {
    if (passed) return void setImmediate(done)
    const index = entries.findIndex(({ chunk }) => chunk === last)
    passed = index >= 0
    writeMany.call(socket, passed ? entries.slice(0, index + 1) : entries, done)
  }
}

/**
 * Ends our side, also below the socket's buffer. After `end()` writes no longer queue up, so an app that sends until
 * they do would never stop.
 * @param {Duplex} socket
 */
function hangUp(socket) {
  if (!socket.writable) return
  const { _final: shutDown } = socket
  socket._final = (done) => done()
  shutDown?.call(socket, () => finished(socket, { writable: false }, () => socket.destroy()))
}

module.exports = { Upgraded }
