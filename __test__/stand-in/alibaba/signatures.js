'use strict'

// Checks the two signature schemes from the receiving end: ACS3 for ESS and ECS, and V4 for OSS.

const { createHash, createHmac } = require('node:crypto')
const { REGION } = require('./account.js')
const { Refusal } = require('./refusal.js')

const ALLOWED_SKEW_MS = 15 * 60_000
const ACS3 = /^ACS3-HMAC-SHA256 Credential=([^,]+),SignedHeaders=([^,]+),Signature=([0-9a-f]{64})$/
const OSS4 =
  /^OSS4-HMAC-SHA256 Credential=([^/]+)\/([^,]+),(?: ?AdditionalHeaders=([^,]+),)? ?Signature=([0-9a-f]{64})$/
const ACS3_REQUIRED = ['action', 'content-sha256', 'date', 'signature-nonce', 'version'].map((name) => `x-acs-${name}`)

/**
 * @typedef {import('../serve.js').Request} Request
 * @typedef {import('./account.js').Key} Key
 */

/** @param {string} text */
const sha256 = (text) => createHash('sha256').update(text).digest('hex')

/** @type {(key: string | Buffer, text: string) => Buffer} */
const hmac = (key, text) => createHmac('sha256', key).update(text).digest()

/** @param {string} text */
const percentEncode = (text) =>
  encodeURIComponent(text).replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`)

/** @param {URL} url */
function canonicalQuery(url) {
  const names = [...url.searchParams.keys()].toSorted()
  return names.map((name) => `${percentEncode(name)}=${percentEncode(String(url.searchParams.get(name)))}`).join('&')
}

/** @type {(request: Request, names: string[]) => string} */
const canonicalHeaders = ({ headers }, names) =>
  names
    .toSorted()
    .map((name) => `${name}:${String(headers[name] ?? '').trim()}\n`)
    .join('')

/** @param {number} epochMs */
const isRecent = (epochMs) => Math.abs(Date.now() - epochMs) <= ALLOWED_SKEW_MS

/**
 * The id of the key that a request claims to be signed with.
 * @param {Request} request
 */
const claimedKeyId = ({ headers }) => /Credential=([^,/]+)/.exec(headers.authorization ?? '')?.[1] ?? ''

/**
 * @param {Request} request
 * @param {Key | undefined} key
 * @param {Set<string>} usedNonces
 */
function verifyAcs3(request, key, usedNonces) {
  const { method, url, headers, body } = request
  const [, , list = '', signature] = ACS3.exec(headers.authorization ?? '') ?? []
  const signed = list.split(';')
  const sent = Object.keys(headers).filter((name) => name.startsWith('x-acs-') || name === 'content-type')
  const unsigned = ['host', ...ACS3_REQUIRED, ...sent].find((name) => !signed.includes(name) || !headers[name])
  if (unsigned) throw new Refusal(400, 'IncompleteSignature', `The header ${unsigned} is missing or not signed.`)
  if (!key) throw new Refusal(400, 'InvalidAccessKeyId.NotFound', 'No such access key.')

  const lines = [method, url.pathname, canonicalQuery(url), canonicalHeaders(request, signed), list, sha256(body)]
  const expected = hmac(key.secret, `ACS3-HMAC-SHA256\n${sha256(lines.join('\n'))}`).toString('hex')
  if (signature !== expected || headers['x-acs-content-sha256'] !== sha256(body)) {
    throw new Refusal(403, 'SignatureDoesNotMatch', 'The signature differs from the one computed here.')
  }
  if (headers['x-acs-security-token'] !== key.token) {
    throw new Refusal(400, 'InvalidSecurityToken.MismatchWithAccessKey', 'The security token belongs to another key.')
  }
  if (key.expiresAt <= Date.now()) throw new Refusal(400, 'InvalidSecurityToken.Expired', 'The token is too old.')
  const date = String(headers['x-acs-date'])
  if (!/^[\d-]{10}T[\d:]{8}Z$/.test(date) || !isRecent(Date.parse(date))) {
    throw new Refusal(400, 'InvalidTimeStamp.Expired', 'The date is not within 15 minutes of ours.')
  }
  const nonce = String(headers['x-acs-signature-nonce'])
  if (usedNonces.has(nonce)) throw new Refusal(400, 'SignatureNonceUsed', 'The nonce has been seen before.')
  usedNonces.add(nonce)
}

/**
 * Takes path-style requests with no query, whose path is the canonical `/bucket/key`.
 * @param {Request} request
 * @param {Key | undefined} key
 */
function verifyOss4(request, key) {
  const { method, url, headers } = request
  const [, , scope, additional = '', signature] = OSS4.exec(headers.authorization ?? '') ?? []
  const date = String(headers['x-oss-date'])
  const scopeParts = [date.slice(0, 8), REGION, 'oss', 'aliyun_v4_request']
  if (scope !== scopeParts.join('/') || headers['x-oss-content-sha256'] !== 'UNSIGNED-PAYLOAD') {
    throw new Refusal(400, 'InvalidArgument', `Expected a V4 signature for ${REGION} over an unsigned payload.`)
  }
  if (!key || headers['x-oss-security-token'] !== key.token) {
    throw new Refusal(403, 'InvalidAccessKeyId', 'No such access key, or not with this security token.')
  }

  const isSigned = (/** @type {string} */ name) =>
    /^(x-oss-.*|content-type|content-md5)$/.test(name) || additional.split(';').includes(name)
  const path = decodeURIComponent(url.pathname).split('/').map(percentEncode).join('/')
  const signedHeaders = canonicalHeaders(request, Object.keys(headers).filter(isSigned))
  const canonical = [method, path, '', signedHeaders, additional, 'UNSIGNED-PAYLOAD'].join('\n')
  const signingKey = scopeParts.reduce(hmac, Buffer.from(`aliyun_v4${key.secret}`))
  if (signature !== hmac(signingKey, ['OSS4-HMAC-SHA256', date, scope, sha256(canonical)].join('\n')).toString('hex')) {
    throw new Refusal(403, 'SignatureDoesNotMatch', 'The signature differs from the one computed here.')
  }
  if (key.expiresAt <= Date.now()) throw new Refusal(403, 'SecurityTokenExpired', 'The token is too old.')
  if (!isRecent(Date.parse(date.replace(/^(\d{4})(\d\d)(\d\dT\d\d)(\d\d)/, '$1-$2-$3:$4:')))) {
    throw new Refusal(403, 'RequestTimeTooSkewed', 'The date is not within 15 minutes of ours.')
  }
}

module.exports = { claimedKeyId, verifyAcs3, verifyOss4 }
