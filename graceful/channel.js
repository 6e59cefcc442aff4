'use strict'

const fs = require('node:fs')
const net = require('node:net')
const os = require('node:os')
const path = require('node:path')
const { asObject, option } = require('./pm2.js')

const RETRY_MS = 1000
const MAX_LINE_LENGTH = 65_536
// Node versions differ in how they pad a shorter name, and the padding is part of the address.
const ABSTRACT_NAME_LENGTH = 107

/** The connection to the module, one JSON object a line. It is quiet about failure and keeps no process alive. */
class Channel {
  #address = moduleAddress()
  /** @type {net.Socket | null} */
  #socket = null
  #aloneSince = performance.now()
  #onConnect
  #onMessage

  /** @param {{ onConnect(): void, onMessage(message: Record<string, any>): void }} listeners */
  constructor({ onConnect, onMessage }) {
    this.#onConnect = onConnect
    this.#onMessage = onMessage
    this.#connect()
  }

  /** Whether a message would go out now, and not queue behind others that the module has yet to read. */
  get clear() {
    return this.#socket?.writableLength === 0
  }

  /** How long there has been no module. */
  get aloneMs() {
    return this.#socket ? 0 : performance.now() - this.#aloneSince
  }

  /** @param {object} message */
  send(message) {
    this.#socket?.write(`${JSON.stringify(message)}\n`)
  }

  #connect() {
    const socket = new net.Socket().unref().setEncoding('utf8')
    let unfinished = ''
    socket.on('connect', () => {
      this.#socket = socket
      this.#onConnect()
    })
    socket.on('data', (text) => {
      const lines = (unfinished + text).split('\n')
      unfinished = lines.pop() ?? ''
      if (unfinished.length > MAX_LINE_LENGTH) socket.destroy()
      for (const line of lines) this.#onMessage(asObject(line))
    })
    socket.on('error', () => {})
    socket.on('close', () => {
      if (this.#socket) this.#aloneSince = performance.now()
      this.#socket = null
      setTimeout(() => this.#connect(), RETRY_MS).unref()
    })
    try {
      socket.connect(this.#address)
    } catch {
      // Node's permission model forbids it.
      socket.destroy()
    }
  }
}

/** Given an abstract name, Node 18 cannot connect and Node 20.5 spins for ever. */
function hasAbstractSockets() {
  const [major, minor] = process.versions.node.split('.').map(Number)
  return process.platform === 'linux' && (major >= 22 || (major === 20 && minor >= 8))
}

/** An abstract socket where there is one, so that an app of another user needs no way into PM2's home. */
function moduleAddress() {
  try {
    if (hasAbstractSockets()) {
      // Containers can share a network, and with it these names, while their daemons have the same pid.
      const pidNamespace = fs.statSync('/proc/self/ns/pid').ino
      return `\0${`pm2-lifecycle-rs.${process.ppid}.${pidNamespace}.`.padEnd(ABSTRACT_NAME_LENGTH, '-')}`
    }
  } catch {
    // There is no /proc.
  }
  return path.join(option('PM2_HOME') || path.join(os.homedir(), '.pm2'), 'pm2-lifecycle-rs/workers.sock')
}

module.exports = { Channel, hasAbstractSockets }
