'use strict'

const { randomUUID } = require('node:crypto')

const ACCOUNT_ID = '1000000000000001'
const REGION = 'cn-hangzhou'

/**
 * @typedef {{ id: string, secret: string, token?: string, expiresAt: number, ownerId?: string }} Key
 * @typedef {{ Effect: string, Action: string | string[], Resource: string | string[] }} Statement
 * @typedef {{ Version: string, Statement: Statement[] }} Policy
 */

/** The RAM side of an account: its access keys, and what they may do. */
class Account {
  /** @type {Map<string, Key>} */
  keys = new Map()
  /** @type {Policy | undefined} without one, everything is allowed */
  policy

  /**
   * A key with a lifetime is a role's, and comes with a security token.
   * @param {{ ownerId?: string, lifetimeSeconds?: number }} [options] calls are put down to the instance `ownerId`
   * @returns {Key}
   */
  issueKey({ ownerId, lifetimeSeconds = Infinity } = {}) {
    const isTemporary = Number.isFinite(lifetimeSeconds)
    const key = {
      id: `${isTemporary ? 'STS.' : ''}fake-key-${this.keys.size + 1}`,
      secret: `fake-secret-${randomUUID()}`,
      token: isTemporary ? `fake/token+${randomUUID()}==` : undefined,
      expiresAt: Date.now() + lifetimeSeconds * 1000,
      ownerId,
    }
    this.keys.set(key.id, key)
    return key
  }

  /**
   * @param {string} permission such as `ess:DescribeLifecycleHooks`
   * @param {string} resource
   */
  allows(permission, resource) {
    if (!this.policy) return true
    const grants = (/** @type {Statement} */ { Effect, Action, Resource }) =>
      Effect === 'Allow' && matchesAny(Action, permission) && matchesAny(Resource, resource)
    return this.policy.Version === '1' && this.policy.Statement.some(grants)
  }
}

/**
 * @param {string | string[]} patterns in which `*` stands for any text
 * @param {string} text
 */
function matchesAny(patterns, text) {
  const toRegExp = (/** @type {string} */ pattern) => pattern.replace(/[^\w*]/g, '\\$&').replaceAll('*', '.*')
  return [patterns].flat().some((pattern) => new RegExp(`^${toRegExp(pattern)}$`).test(text))
}

/**
 * @param {string} service
 * @param {string} path
 */
const resourceName = (service, path) => `acs:${service}:${REGION}:${ACCOUNT_ID}:${path}`

/**
 * Alibaba's form of a time: UTC, in whole seconds.
 * @param {number} epochMs
 */
const timeText = (epochMs) => new Date(epochMs).toISOString().replace(/\.\d+Z$/, 'Z')

module.exports = { ACCOUNT_ID, Account, REGION, resourceName, timeText }
