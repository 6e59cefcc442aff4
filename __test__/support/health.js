'use strict'

// What the health and rollout tests share.

const { freePort, get, startHost } = require('../rig')
const { PRELOAD, site } = require('./site.js')
const { startReceiver } = require('./webhook.js')

/** A host that scales nothing, with its HTTP port open and a webhook. */
async function startWatchedHost(t, { settings, ...options } = {}) {
  const [httpPort, receiver] = [await freePort(), await startReceiver(t)]
  const quick = { scaling: 'off', warmup_seconds: 1, poll_seconds: 0.2, http_port: httpPort, webhook_url: receiver.url }
  const host = await startHost(t, { settings: { ...quick, ...settings }, ...options })

  return Object.assign(host, {
    httpPort,
    /** The webhook's posts of one event that mention the app. */
    posts: (event, app = 'web') => receiver.events(event).filter(({ text }) => text.includes(app)),
    waitForPost: (event, app, count = 1) => host.waitFor(`a post of ${event}`, () => host.posts(event, app)[count - 1]),
    readyStatus: async () => (await get(`http://127.0.0.1:${httpPort}/ready`)).status,

    /**
     * Starts preloaded sites of two workers each, and returns each one's `port` and `pids`. An entry is what `site` takes,
     * with PM2's options under `pm2`; `ready: true` gives it a `ready_url`.
     */
    async startSites(...entries) {
      const sites = []
      for (const { name = 'web', ready, lifecycle, pm2, ...rest } of entries) {
        const port = await freePort()
        const block = { ...(ready && { ready_url: `http://127.0.0.1:${port}/health` }), ...lifecycle }
        const pm2Options = { instances: 2, node_args: PRELOAD, ...pm2 }
        sites.push({ name, port, app: site(host, { name, port, lifecycle: block, ...rest }, pm2Options) })
      }
      await host.startApps(sites.map(({ app }) => app))
      for (const entry of sites) {
        await host.waitForEvents('listening', entry.app.instances, entry.name)
        entry.pids = (await host.waitForWorkers(entry.name, entry.app.instances)).map(({ pid }) => pid)
      }
      const isKnown = (apps, { name, app }) =>
        apps.some(
          (shown) =>
            shown.name === name &&
            shown.workers === app.instances &&
            shown.cpu !== null &&
            shown.preloaded === app.node_args.includes(PRELOAD[1]),
        )
      await host.waitForStatus('warm workers', ({ apps }) => sites.every((entry) => isKnown(apps, entry)))
      return sites
    },
  })
}

module.exports = { startWatchedHost }
