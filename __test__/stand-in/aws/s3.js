'use strict'

const { createHash } = require('node:crypto')
const { ApiError } = require('./wire.js')

const BUCKET = 'claims'

/** @type {Record<string, string>} */
const ACTIONS = { PUT: 'PutObject', GET: 'GetObject', HEAD: 'HeadObject', DELETE: 'DeleteObject' }

/**
 * A path-style request, in the shape of a Query call.
 * @param {import('../serve.js').Request} request
 * @returns {Record<string, string>}
 */
function objectCallOf({ method, url, headers, body }) {
  const [, bucket, ...key] = url.pathname.split('/')
  return {
    Action: ACTIONS[method] ?? method,
    Bucket: bucket,
    Key: decodeURIComponent(key.join('/')),
    Body: body,
    IfMatch: headers['if-match'] ?? '',
    IfNoneMatch: headers['if-none-match'] ?? '',
  }
}

/** @param {string} body */
const etagOf = (body) => `"${createHash('md5').update(body).digest('hex')}"`

const noSuchKey = () => new ApiError(404, 'NoSuchKey', 'The specified key does not exist.')

/**
 * @param {InstanceType<typeof import('./index.js').Aws>} cloud
 * @param {Record<string, string>} params
 */
function storedObject(cloud, { Bucket, Key }) {
  if (Bucket !== BUCKET) throw new ApiError(404, 'NoSuchBucket', 'The specified bucket does not exist')
  return cloud.claims.get(Key)
}

/** @type {import('./api.js').Operations} */
const S3 = {
  PutObject(cloud, params) {
    const { Key, Body, IfMatch, IfNoneMatch } = params
    const stored = storedObject(cloud, params)
    if (stored === undefined && IfMatch) throw noSuchKey()
    if (stored !== undefined && (IfNoneMatch === '*' || (IfMatch && IfMatch !== etagOf(stored)))) {
      throw new ApiError(412, 'PreconditionFailed', 'At least one of the pre-conditions you specified did not hold')
    }
    cloud.claims.set(Key, Body)
    return { status: 200, headers: { etag: etagOf(Body), 'content-length': 0 } }
  },

  GetObject(cloud, params) {
    const body = storedObject(cloud, params)
    if (body === undefined) throw noSuchKey()
    const headers = {
      etag: etagOf(body),
      'content-length': Buffer.byteLength(body),
      'last-modified': new Date().toUTCString(),
    }
    return { status: 200, headers, body }
  },
}

module.exports = { BUCKET, S3, objectCallOf }
