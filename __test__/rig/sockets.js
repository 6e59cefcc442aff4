'use strict'

// Polling through either command line would start Node ten times a second and disturb what is being measured.

const net = require('node:net')

const REPLY_TIMEOUT_MS = 15_000

/**
 * Sends one request over a Unix socket.
 * @param {string} socketPath
 * @param {Buffer | string} request
 * @param {(received: Buffer) => string | undefined} replyIn the reply's JSON, once all of it has arrived
 */
async function exchange(socketPath, request, replyIn) {
  const socket = net.connect(socketPath)
  socket.setTimeout(REPLY_TIMEOUT_MS, () => socket.destroy(new Error(`no reply on ${socketPath}`)))
  socket.write(request)
  let received = Buffer.alloc(0)
  for await (const chunk of socket) {
    received = Buffer.concat([received, chunk])
    const text = replyIn(received)
    if (text === undefined) continue
    const reply = JSON.parse(text)
    if (reply.error) throw new Error(reply.error)
    return reply
  }
  throw new Error(`${socketPath} closed without a reply`)
}

/** @param {string} text */
function framePart(text) {
  const length = Buffer.alloc(4)
  length.writeUInt32BE(Buffer.byteLength(text))
  return Buffer.concat([length, Buffer.from(text)])
}

/**
 * Calls a method of the PM2 daemon. A frame is a part count, then parts prefixed by their length and type.
 * @param {string} socketPath
 * @param {string} method
 * @param {unknown} argument
 */
async function callDaemon(socketPath, method, argument) {
  const call = JSON.stringify({ type: 'call', method, args: [argument] })
  const frame = Buffer.concat([Buffer.from([0x12]), framePart(`j:${call}`), framePart('s:rig')])
  const reply = await exchange(socketPath, frame, (received) => {
    const end = received.length < 5 ? Infinity : 5 + received.readUInt32BE(1)
    return received.length < end ? undefined : received.toString('utf8', 5 + 'j:'.length, end)
  })
  return reply.args[0]
}

/**
 * @param {string} socketPath
 * @param {string} command
 */
async function callAgent(socketPath, command) {
  const line = `${JSON.stringify({ command })}\n`
  const reply = await exchange(socketPath, line, (received) => (received.includes('\n') ? String(received) : undefined))
  return reply.result
}

module.exports = { callAgent, callDaemon }
