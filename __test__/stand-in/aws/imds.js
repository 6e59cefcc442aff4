'use strict'

const { randomUUID } = require('node:crypto')
const { METADATA_FAULTS } = require('../metadata-faults.js')
const { ACCOUNT, REGION, isoTime } = require('./instance.js')

/**
 * @typedef {InstanceType<typeof import('./instance.js').Instance>} Instance
 * @typedef {import('../serve.js').Request} Request
 * @typedef {import('../serve.js').Reply} Reply
 */

const ROLE = 'web-role'
const TTL_HEADER = 'x-aws-ec2-metadata-token-ttl-seconds'
const MAX_TTL_SECONDS = 21_600
const NOT_FOUND = {
  status: 404,
  headers: { 'content-type': 'text/html' },
  body: '<html><head><title>404 - Not Found</title></head></html>',
}

/**
 * @param {Instance} instance
 * @param {Request} request
 * @returns {Reply}
 */
function answerMetadata(instance, request) {
  const reply = instance.metadataFault ? METADATA_FAULTS[instance.metadataFault] : route(instance, request)
  const status = typeof reply === 'object' ? reply.status : undefined
  instance.metadataRequests.push({ method: request.method, path: request.url.pathname, status, at: Date.now() })
  return reply
}

/** @type {typeof answerMetadata} */
function route(instance, request) {
  if (request.method === 'PUT' && request.url.pathname === '/latest/api/token') return issueToken(instance, request)
  if (request.method !== 'GET') return { status: 405 }

  const token = request.headers['x-aws-ec2-metadata-token']
  const allowed = token === undefined ? !instance.metadataVersion.startsWith('v2') : instance.tokens.has(String(token))
  if (!allowed) return { status: 401, headers: { connection: 'close' } }

  const body = itemAt(instance, request.url.pathname)
  return body === undefined ? NOT_FOUND : { status: 200, headers: { 'content-type': 'text/plain' }, body }
}

/** @type {typeof answerMetadata} */
function issueToken(instance, { headers }) {
  if (instance.metadataVersion.endsWith('hop_limit')) return 'hang'
  if (instance.metadataVersion === 'v1' || headers['x-forwarded-for']) return { status: 403 }
  const ttl = Number(headers[TTL_HEADER])
  if (!Number.isInteger(ttl) || ttl < 1 || ttl > MAX_TTL_SECONDS) return { status: 400 }
  const token = randomUUID()
  instance.tokens.add(token)
  return { status: 200, headers: { [TTL_HEADER]: ttl }, body: token }
}

/**
 * @param {Instance} instance
 * @param {string} path
 */
function itemAt(instance, path) {
  if (path === '/latest/dynamic/instance-identity/document') return JSON.stringify(identityOf(instance), null, 2)
  const item = path.match(/^\/latest\/meta-data\/(.*?)\/?$/)?.[1] ?? ''
  /** @type {Record<string, string | undefined>} */
  const fixed = {
    'instance-id': instance.id,
    'instance-action': 'none',
    'instance-life-cycle': 'on-demand',
    'placement/region': REGION,
    'services/partition': 'aws',
    'autoscaling/target-lifecycle-state': instance.targetState,
    'events/maintenance/scheduled': '[]',
    'iam/security-credentials': ROLE,
    [`iam/security-credentials/${ROLE}`]: JSON.stringify({
      Code: 'Success',
      LastUpdated: isoTime(0),
      Type: 'AWS-HMAC',
      ...instance.credentials,
      Expiration: isoTime(6 * 3600),
    }),
  }
  const posted = instance.metadata.get(item)
  return (typeof posted === 'function' ? posted() : posted) ?? fixed[item]
}

/** @param {Instance} instance */
function identityOf(instance) {
  return {
    accountId: ACCOUNT,
    architecture: 'x86_64',
    availabilityZone: `${REGION}a`,
    billingProducts: null,
    imageId: 'ami-0123456789abcdef0',
    instanceId: instance.id,
    instanceType: 'm5.large',
    kernelId: null,
    pendingTime: '2026-01-01T00:00:00Z',
    privateIp: '127.0.0.1',
    region: REGION,
    version: '2017-09-30',
  }
}

module.exports = { answerMetadata }
