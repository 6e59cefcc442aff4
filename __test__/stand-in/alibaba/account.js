'use strict'

const { randomUUID } = require('node:crypto')
const { allows } = require('../policy.js')

const ACCOUNT_ID = '1000000000000001'
const REGION = 'cn-hangzhou'

/**
 * @typedef {{ id: string, secret: string, token?: string, expiresAt: number, ownerId?: string }} Key
 * @typedef {import('../policy.js').Policy} Policy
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
    return !this.policy || (this.policy.Version === '1' && allows(this.policy, { action: permission, resource }))
  }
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
