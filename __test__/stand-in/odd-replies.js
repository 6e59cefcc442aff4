'use strict'

// What something between a host and its cloud may send in place of an answer. The call has no effect.

const { Readable } = require('node:stream')
const { METADATA_FAULTS } = require('./metadata-faults.js')

const HUGE_MEBIBYTES = 64
const MEBIBYTE = Buffer.alloc(2 ** 20, ' ')

/** @param {import('./ledger.js').Call} call */
function* hugeBody(call) {
  for (let sent = 0; sent < HUGE_MEBIBYTES; sent += 1) yield MEBIBYTE
  call.wasReadWhole = true
}

/**
 * @param {string | undefined} fault
 * @param {import('./ledger.js').Call} call
 * @returns {import('./serve.js').Reply | undefined} nothing for a fault of another kind
 */
function oddReply(fault, call) {
  if (fault !== 'html' && fault !== 'huge') return undefined
  call.error = fault
  if (fault === 'html') return METADATA_FAULTS.html
  // S3's clients refuse an object without these before they read any of it.
  const headers = { 'content-length': HUGE_MEBIBYTES * 2 ** 20, etag: '"0"', 'last-modified': new Date().toUTCString() }
  return { status: 200, headers, body: Readable.from(hugeBody(call), { objectMode: false }) }
}

module.exports = { oddReply }
