'use strict'

// The envelope that ESS and ECS share: the action in a header, parameters in the query, JSON back.

const { randomUUID } = require('node:crypto')
const { ecs } = require('./ecs.js')
const { ess } = require('./ess.js')
const { Refusal } = require('./refusal.js')
const { verifyAcs3 } = require('./signatures.js')

/**
 * @typedef {import('./parameters.js').Params} Params
 * @typedef {object} Service
 * @property {string} name
 * @property {string} version
 * @property {Record<string, (cloud: import('./gateway.js').Cloud, params: Params) => object>} actions
 * @property {(params: Params) => string[]} resources what a RAM policy has to cover
 */

/** @type {(status: number, fields: object) => import('../serve.js').Reply} */
const json = (status, fields) => ({
  status,
  headers: { 'content-type': 'application/json;charset=utf-8' },
  body: JSON.stringify({ RequestId: randomUUID().toUpperCase(), ...fields }),
})

/** @type {import('./gateway.js').Protocol} */
const rpc = {
  faults: {
    denied: new Refusal(403, 'Forbidden.RAM', 'The caller may not do this.'),
    throttled: new Refusal(400, 'Throttling', 'Too many calls.'),
    throttled_user: new Refusal(400, 'Throttling.User', 'Too many calls from this account.'),
    unavailable: new Refusal(503, 'ServiceUnavailable', 'Try again later.'),
  },

  describe: ({ headers, url }) => ({
    action: String(headers['x-acs-action']),
    params: Object.fromEntries(url.searchParams),
  }),

  verify: (cloud, request, key) => verifyAcs3(request, key, cloud.usedNonces),

  perform(cloud, { headers }, { action, params }) {
    const service = [ess, ecs].find(({ version }) => version === headers['x-acs-version'])
    if (!service || !Object.hasOwn(service.actions, action)) {
      throw new Refusal(404, 'InvalidAction.NotFound', `Version ${headers['x-acs-version']} has no ${action}.`)
    }
    const isAllowed = (/** @type {string} */ resource) => cloud.account.allows(`${service.name}:${action}`, resource)
    if (!service.resources(params).every(isAllowed)) throw rpc.faults.denied
    return json(200, service.actions[action](cloud, params))
  },

  refuse: ({ status, code, message }) => json(status, { Code: code, Message: message }),
}

module.exports = { rpc }
