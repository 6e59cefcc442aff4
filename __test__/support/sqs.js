'use strict'

const { assertLoopback } = require('../rig/http.js')

// moto takes the service and the region from this header, and checks no signature until it is told to.
const AUTHORIZATION = 'AWS4-HMAC-SHA256 Credential=setup/20250101/eu-west-1/sqs/aws4_request, SignedHeaders=, Signature='

/** One unsigned call to the SQS of a moto server. */
async function callSqs(url, action, params) {
  assertLoopback(url)
  const headers = {
    authorization: AUTHORIZATION,
    'content-type': 'application/x-amz-json-1.0',
    'x-amz-target': `AmazonSQS.${action}`,
  }
  const response = await fetch(url, { method: 'POST', headers, body: JSON.stringify(params) })
  const body = await response.text()
  if (!response.ok) throw new Error(`${action} got ${response.status}: ${body}`)
  return JSON.parse(body || '{}')
}

module.exports = { callSqs }
