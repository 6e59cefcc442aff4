'use strict'

const addon = require('./addon.js')()

addon.startAgent(
  { settings: process.env['pm2-lifecycle-rs'], nodePath: process.execPath, cliPath: require.resolve('./cli.js') },
  (message) => process.connected && process.send?.(JSON.parse(message)),
)

// `pm2 trigger` sends the action's name, or `{ msg }` when it was given a parameter.
process.on('message', (/** @type {string | { msg?: unknown } | null} */ message) => {
  const action = typeof message === 'string' ? message : message?.msg
  if (typeof action === 'string') addon.trigger(action)
})

// A module outlives a killed daemon, and the next daemon would start a second one.
process.on('disconnect', () => process.exit(0))
