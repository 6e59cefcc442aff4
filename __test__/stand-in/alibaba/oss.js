'use strict'

// One OSS bucket, addressed path-style.

const { randomUUID } = require('node:crypto')
const { resourceName } = require('./account.js')
const { Refusal } = require('./refusal.js')
const { verifyOss4 } = require('./signatures.js')

const BUCKET = 'claims'

/** @type {Record<string, string>} */
const ACTIONS = { PUT: 'PutObject', GET: 'GetObject' }

/**
 * @param {import('./gateway.js').Cloud} cloud
 * @param {import('../serve.js').Request} request
 * @param {string} key
 */
function putObject({ claims, versioning }, { headers, body }, key) {
  // Once versioning has been on, even if it is now suspended, OSS ignores the condition.
  if (headers['x-oss-forbid-overwrite'] === 'true' && !versioning && claims.has(key)) {
    throw new Refusal(409, 'FileAlreadyExists', 'The object exists and may not be overwritten.')
  }
  claims.set(key, body)
  return { status: 200, headers: versioning === 'enabled' ? { 'x-oss-version-id': randomUUID() } : {} }
}

/** @type {import('./gateway.js').Protocol} */
const oss = {
  faults: {
    denied: new Refusal(403, 'AccessDenied', 'The caller may not do this.'),
    throttled: new Refusal(503, 'QpsLimitExceeded', 'Too many calls.'),
    unavailable: new Refusal(503, 'ServiceUnavailable', 'Try again later.'),
  },

  describe({ method, url }) {
    const [, bucket, ...key] = decodeURIComponent(url.pathname).split('/')
    return { action: ACTIONS[method] ?? method, params: { bucket, key: key.join('/') } }
  },

  verify: (_cloud, request, key) => verifyOss4(request, key),

  perform(cloud, request, { action, params: { bucket, key } }) {
    if (!(request.method in ACTIONS)) throw new Refusal(405, 'MethodNotAllowed', 'Objects are only put and got here.')
    if (!cloud.account.allows(`oss:${action}`, resourceName('oss', `${bucket}/${key}`))) throw oss.faults.denied
    if (bucket !== BUCKET) throw new Refusal(404, 'NoSuchBucket', 'There is no such bucket.')
    if (action === 'PutObject') return putObject(cloud, request, key)
    if (!cloud.claims.has(key)) throw new Refusal(404, 'NoSuchKey', 'There is no such object.')
    return { status: 200, body: cloud.claims.get(key) }
  },

  refuse: ({ status, code, message }) => ({
    status,
    headers: { 'content-type': 'application/xml' },
    body: `<?xml version="1.0" encoding="UTF-8"?>
<Error>
  <Code>${code}</Code>
  <Message>${message}</Message>
  <RequestId>${randomUUID()}</RequestId>
</Error>
`,
  }),
}

module.exports = { BUCKET, oss }
