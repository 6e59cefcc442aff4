'use strict'

// The part of a policy's grammar that IAM and RAM share, and that `iam-policy` uses.

/**
 * @typedef {string | string[]} Patterns
 * @typedef {{ Effect: string, Action: Patterns, Resource: Patterns, Condition?: Conditions }} Statement
 * @typedef {Record<string, Record<string, Patterns>>} Conditions by operator, then by key
 * @typedef {{ Version: string, Statement: Statement[] }} Policy
 * @typedef {{ action: string, resource: string, context?: Record<string, string> }} Access
 */

/**
 * @param {Policy} policy
 * @param {Access} access
 */
function allows(policy, { action, resource, context = {} }) {
  return policy.Statement.some(
    ({ Effect, Action, Resource, Condition = {} }) =>
      Effect === 'Allow' && matchesAny(Action, action) && matchesAny(Resource, resource) && holds(Condition, context),
  )
}

/**
 * @param {Conditions} conditions
 * @param {Record<string, string>} context
 */
function holds({ StringLike = {}, ...others }, context) {
  const isMet = (/** @type {string} */ key) => key in context && matchesAny(StringLike[key], context[key])
  return Object.keys(others).length === 0 && Object.keys(StringLike).every(isMet)
}

/**
 * @param {string | string[]} patterns in which `*` stands for any text
 * @param {string} text
 */
function matchesAny(patterns, text) {
  const toRegExp = (/** @type {string} */ pattern) => pattern.replace(/[^\w*]/g, '\\$&').replaceAll('*', '.*')
  return [patterns].flat().some((pattern) => new RegExp(`^${toRegExp(pattern)}$`).test(text))
}

module.exports = { allows }
