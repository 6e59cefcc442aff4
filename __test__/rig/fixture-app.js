'use strict'

const path = require('node:path')

/**
 * What `apps/service.js` does.
 * @typedef {object} Behaviour
 * @property {string} [name]
 * @property {number} [port] without one it runs no server
 * @property {boolean} [portPerInstance] each worker adds its instance number to the port
 * @property {number} [listenAfterMs]
 * @property {number} [crashAfterMs]
 * @property {'default' | 'close' | 'ignore'} [onStop] no handler, an orderly exit, or deaf to signals
 * @property {number} [stopMs] clean-up time before an orderly exit
 * @property {string} [dutyFile] holds the share of a core to burn: `0.5`, or by instance, `{"0": 1, "*": 0}`
 * @property {number} [holdMb] memory to occupy
 */

/**
 * An ecosystem entry for the fixture app.
 * @param {Behaviour} [behaviour]
 * @param {Record<string, any>} [pm2Options]
 */
function fixtureApp({ name = 'web', ...behaviour } = {}, pm2Options = {}) {
  return {
    name,
    script: path.join(__dirname, '../apps/service.js'),
    exec_mode: 'cluster',
    instances: 1,
    kill_timeout: 10_000,
    ...pm2Options,
    env: { FIXTURE_BEHAVIOUR: JSON.stringify({ name, ...behaviour }), ...pm2Options.env },
  }
}

module.exports = { fixtureApp }
