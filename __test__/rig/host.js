'use strict'

const { execFileSync, spawnSync } = require('node:child_process')
const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { assertLoopback } = require('./http.js')
const { ROOT, cachedDirectory, tarball } = require('./package.js')
const { isAlive, killAllWith, run, spawn } = require('./processes.js')
const { releasedTarball } = require('./released.js')
const { callAgent, callDaemon } = require('./sockets.js')
const { LIST_POLL_MS, waitFor } = require('./wait.js')

const MODULE = 'pm2-lifecycle-rs'
const CLOSED_PORT_URL = 'http://127.0.0.1:9'
const PM2_UNDER_TEST = process.env.PM2_UNDER_TEST || 'pm2'
const TARBALLS = { current: tarball, previous: releasedTarball }

/**
 * @typedef {import('./processes.js').RunOptions} RunOptions
 * @typedef {import('./wait.js').WaitOptions} WaitOptions
 * @typedef {Record<string, string | number | boolean | undefined>} Settings
 * @typedef {{ event: string, app: string, pid: number, instance: number, at: number }} AppEvent
 *
 * @typedef {object} HostOptions
 * @property {{ settings: Settings, env: NodeJS.ProcessEnv }} [instance] the stand-in instance that this host is
 * @property {Settings} [settings] stored before the module first starts; `undefined` leaves a key out
 * @property {object[]} [apps] ecosystem entries
 * @property {NodeJS.ProcessEnv} [env]
 * @property {Record<string, string>} [hostRoot] files that the module reads in place of those under `/`
 * @property {'cached' | 'real' | 'none'} [install] `cached` shares the files of one real `pm2 install`
 * @property {'current' | 'previous'} [release] `previous` installs the last release in place of the checkout
 * @property {boolean} [start] false prepares the home and starts nothing
 * @property {string} [pm2] the package to take PM2 from
 */

/** @type {Set<Host>} */
const openHosts = new Set()

// PM2's daemon detaches, so it would outlive an interrupted run.
process.on('exit', () => openHosts.forEach((host) => host.destroy()))
for (const signal of /** @type {const} */ (['SIGINT', 'SIGTERM'])) {
  process.on(signal, () => process.exit(128 + os.constants.signals[signal]))
}

/** A private PM2 with the module installed. It inherits no credentials, and every cloud address is on loopback. */
class Host {
  #install
  #release
  /** @type {string[]} */
  #mounts = []

  /** @param {HostOptions} options */
  constructor({ instance, settings, env, hostRoot, install = 'cached', release = 'current', pm2 = PM2_UNDER_TEST }) {
    this.#install = install
    this.#release = release
    // Short, because socket paths hold only about 100 bytes.
    this.dir = fs.realpathSync(fs.mkdtempSync('/tmp/plr-'))
    openHosts.add(this)
    this.pm2Home = path.join(this.dir, '.pm2')
    this.stateDir = path.join(this.pm2Home, MODULE)
    this.installDir = path.join(this.pm2Home, 'modules', MODULE)
    this.moduleDir = path.join(this.installDir, 'node_modules', MODULE)
    this.ecosystemFile = path.join(this.dir, 'ecosystem.json')
    this.pm2Bin = path.join(ROOT, 'node_modules', pm2, 'bin/pm2')
    /** @type {NodeJS.ProcessEnv} */
    this.env = {
      PATH: `${path.dirname(process.execPath)}${path.delimiter}${process.env.PATH}`,
      HOME: this.dir,
      TMPDIR: path.join(this.dir, 'tmp'),
      PM2_HOME: this.pm2Home,
      PM2_DISABLE_VERSION_CHECK: 'true',
      PM2_NO_INTERACTION: 'true',
      AWS_EC2_METADATA_SERVICE_ENDPOINT: CLOSED_PORT_URL,
      AWS_ENDPOINT_URL: CLOSED_PORT_URL,
      npm_config_offline: 'true',
      npm_config_audit: 'false',
      npm_config_update_notifier: 'false',
      FIXTURE_EVENTS: path.join(this.dir, 'events.jsonl'),
      RIG_HOST: this.dir,
      ...(hostRoot && { PM2_LIFECYCLE_HOST_ROOT: path.join(this.dir, 'root') }),
      ...instance?.env,
      ...env,
    }

    for (const directory of ['tmp', 'root', '.pm2/modules']) {
      fs.mkdirSync(path.join(this.dir, directory), { recursive: true })
    }
    // Without this file PM2 reports its first start to its makers.
    fs.writeFileSync(path.join(this.pm2Home, 'touch'), String(Date.now()))
    for (const [file, text] of Object.entries(hostRoot ?? {})) this.writeHostFile(file, text)
    this.#seedSettings({
      cloud: 'none',
      metadata_url: CLOSED_PORT_URL,
      api_url: CLOSED_PORT_URL,
      ...instance?.settings,
      ...settings,
    })
  }

  /** @param {Settings} settings */
  #seedSettings(settings) {
    const given = Object.entries(settings).filter(([, value]) => value !== undefined)
    const conf = { [MODULE]: Object.fromEntries(given.map(([key, value]) => [key, String(value)])) }
    for (const url of [settings.metadata_url, settings.api_url]) {
      if (/^https?:\/\/\w/.test(String(url))) assertLoopback(String(url))
      // Only AWS has variables that stand in for these two.
      if (!url && !['aws', 'none'].includes(String(settings.cloud))) throw new Error('give metadata_url and api_url')
    }
    fs.writeFileSync(path.join(this.pm2Home, 'module_conf.json'), JSON.stringify(conf))
  }

  /** Leaves the home as `pm2 install` would, without running npm again. */
  async linkCachedInstall() {
    const packed = await TARBALLS[this.#release]()
    const fill = (/** @type {string} */ directory) => installOnceInto(directory, packed)
    const cache = await cachedDirectory(`install-${this.#release}`, () => [packed], fill)
    const filter = (/** @type {string} */ source, /** @type {string} */ target) => {
      // The addon is too large to copy for every host.
      if (source.endsWith('.node')) fs.symlinkSync(source, target)
      return !source.endsWith('.node')
    }
    fs.cpSync(path.join(cache, 'files'), this.installDir, { recursive: true, verbatimSymlinks: true, filter })
    const confFile = path.join(this.pm2Home, 'module_conf.json')
    const { config } = readJson(path.join(this.moduleDir, 'package.json'))
    const conf = { [MODULE]: { ...config, ...readJson(confFile)[MODULE] }, 'module-db-v2': { [MODULE]: {} } }
    fs.writeFileSync(confFile, JSON.stringify(conf))
  }

  /**
   * @param {string} file relative to the host root
   * @param {string} text
   */
  writeHostFile(file, text) {
    const target = path.join(this.dir, 'root', file)
    fs.mkdirSync(path.dirname(target), { recursive: true })
    fs.writeFileSync(target, text)
  }

  /**
   * Runs `mount`, and undoes it with the host. It needs the private mounts that `scripts/e2e.js` gives under root.
   * @param {string[]} args
   * @param {string} target
   */
  mount(args, target) {
    if (!process.env.RIG_PRIVATE_MOUNTS) throw new Error('the rig mounts only in a namespace of its own')
    execFileSync('mount', [...args, target])
    if (!this.#mounts.includes(target)) this.#mounts.push(target)
  }

  /** @param {RunOptions} [options] */
  #within(options) {
    return { cwd: this.dir, ...options, env: { ...this.env, ...options?.env } }
  }

  /** @type {(command: string, args: string[], options?: RunOptions) => ReturnType<typeof spawn>} */
  spawn = (command, args, options) => spawn(command, args, this.#within(options))

  /** @type {(args: string[], options?: RunOptions) => ReturnType<typeof spawn>} */
  spawnCli = (args, options) => this.spawn(process.execPath, [path.join(this.moduleDir, 'cli.js'), ...args], options)

  /** @type {(args: string[], options?: RunOptions) => ReturnType<typeof run>} */
  cli = (args, options) => this.spawnCli(args, { timeoutMs: 120_000, ...options }).done

  /** @type {(args: string[], options?: RunOptions) => ReturnType<typeof run>} */
  pm2 = (args, options) =>
    run(process.execPath, [this.pm2Bin, ...args], this.#within({ timeoutMs: 120_000, ...options }))

  /** Starts the daemon, and with it the module. */
  async start() {
    const mustInstall = this.#install === 'real' && !fs.existsSync(this.moduleDir)
    await this.pm2(mustInstall ? ['install', await TARBALLS[this.#release]()] : ['ping'])
    if (this.#install !== 'none') await this.waitForAgent()
  }

  /** Installs the checkout's module with a real `pm2 install`, over any that is there, and waits for its agent. */
  async installModule() {
    const previous = await this.modulePid().catch(() => undefined)
    await this.pm2(['install', await tarball()])
    await this.waitForAgent(previous)
  }

  /** What PM2's systemd unit does at boot. */
  async boot() {
    await this.pm2(['resurrect'])
    await this.waitForAgent()
  }

  /**
   * @param {object[]} apps
   * @param {{ command?: string, args?: string[] }} [options]
   */
  async startApps(apps, { command = 'start', args = [] } = {}) {
    fs.writeFileSync(this.ecosystemFile, JSON.stringify({ apps }))
    await this.pm2([command, this.ecosystemFile, ...args])
  }

  /**
   * Changes settings as a user does, which restarts the module once for each.
   * @param {Settings} settings
   */
  async set(settings) {
    for (const [key, value] of Object.entries(settings)) {
      const previous = await this.modulePid()
      await this.pm2(['set', `${MODULE}:${key}`, '--', String(value)])
      await this.waitForAgent(previous)
    }
  }

  /** @param {string} action */
  async trigger(action) {
    const { stdout } = await this.pm2(['trigger', MODULE, action])
    return JSON.parse(stdout.slice(stdout.indexOf(']=') + 2))
  }

  status() {
    return callAgent(path.join(this.stateDir, 'agent.sock'), 'status')
  }

  /** @returns {Promise<any[]>} PM2's own process list */
  list() {
    return this.call('getMonitorData', {})
  }

  /**
   * Calls the daemon as PM2's command does, without the time that the command takes to start.
   * @param {string} method
   * @param {unknown} argument
   */
  call(method, argument) {
    return callDaemon(path.join(this.pm2Home, 'rpc.sock'), method, argument)
  }

  /**
   * What a command prints with `--json`.
   * @param {string[]} args
   */
  async json(...args) {
    const { code, stdout, stderr } = await this.cli([...args, '--json'])
    if (!stdout) throw new Error(`${args.join(' ')} ended with code ${code}: ${stderr}`)
    return JSON.parse(stdout)
  }

  /**
   * An app's live workers, by instance number.
   * @param {string} app
   */
  async workers(app) {
    return (await this.list())
      .filter(({ name, pid }) => name === app && isAlive(pid))
      .map(({ pid, pm_id: id, pm2_env: env }) => ({
        pid,
        id,
        instance: Number(env.NODE_APP_INSTANCE),
        status: env.status,
        restarts: env.restart_time,
      }))
      .sort((a, b) => a.instance - b.instance)
  }

  /** @returns {Promise<number | undefined>} */
  async modulePid() {
    return (await this.list()).find(({ name }) => name === MODULE)?.pid
  }

  daemonPid() {
    return Number(readText(path.join(this.pm2Home, 'pm2.pid')))
  }

  /** All that the module has printed. */
  log() {
    return ['out', 'error'].map((stream) => readText(path.join(this.pm2Home, `logs/${MODULE}-${stream}.log`))).join('')
  }

  /**
   * What the fixture apps have recorded, oldest first.
   * @param {string} [event]
   * @param {string} [app]
   * @returns {AppEvent[]}
   */
  events(event, app) {
    const lines = readText(path.join(this.dir, 'events.jsonl')).split('\n').slice(0, -1)
    return lines
      .map((line) => JSON.parse(line))
      .filter((entry) => (!event || entry.event === event) && (!app || entry.app === app))
  }

  /** @type {typeof waitFor} */
  waitFor = (what, check, options) =>
    waitFor(what, check, { ...options, explain: () => `${options?.explain?.() ?? ''}\nmodule log:\n${this.log()}` })

  /**
   * @param {string} what
   * @param {(status: any) => unknown} matches
   * @param {WaitOptions} [options]
   * @returns {Promise<any>} the status that matched
   */
  waitForStatus(what, matches, options) {
    /** @type {unknown} */
    let status
    const check = async () => matches((status = await this.status())) && status
    return this.waitFor(what, check, { ...options, explain: () => `last status: ${JSON.stringify(status)}` })
  }

  /** @type {(phase: string, options?: WaitOptions) => Promise<any>} */
  waitForPhase = (phase, options) => this.waitForStatus(`phase ${phase}`, (status) => status.phase === phase, options)

  /** @param {number} [previousPid] an agent that does not count */
  waitForAgent(previousPid) {
    return this.waitForStatus('the agent to answer', (status) => status.pid !== previousPid)
  }

  /** @type {(pattern: RegExp, options?: WaitOptions) => Promise<RegExpMatchArray>} */
  waitForLog = (pattern, options) => this.waitFor(`${pattern} in the log`, () => this.log().match(pattern), options)

  /**
   * Waits until the app has exactly this many workers, all online.
   * @param {string} app
   * @param {number} count
   * @param {WaitOptions} [options]
   */
  waitForWorkers(app, count, options) {
    const check = async () => {
      const workers = await this.workers(app)
      return workers.length === count && workers.every(({ status }) => status === 'online') && workers
    }
    return this.waitFor(`${count} workers of ${app}`, check, { intervalMs: LIST_POLL_MS, ...options })
  }

  /**
   * @param {string} event
   * @param {number} [count] at least this many
   * @param {string} [app]
   */
  async waitForEvents(event, count = 1, app) {
    await this.waitFor(`${count} ${event} events`, () => this.events(event, app).length >= count)
    return this.events(event, app)
  }

  /** Kills the module without warning, and waits for the one that PM2 starts in its place. */
  async killModule() {
    const pid = await this.waitFor('the module to run', () => this.modulePid())
    process.kill(pid, 'SIGKILL')
    await this.waitForAgent(pid)
  }

  /** @param {NodeJS.Signals} [signal] */
  async killDaemon(signal = 'SIGKILL') {
    const pid = this.daemonPid()
    if (!isAlive(pid)) throw new Error('the daemon is not running')
    process.kill(pid, signal)
    await this.waitFor('the daemon to exit', () => !isAlive(pid))
  }

  /** Ends every process of this host at once, and keeps its files. */
  async powerOff() {
    const pids = killAllWith(`RIG_HOST=${this.dir}`)
    await waitFor("the host's processes to end", () => !pids.some(isAlive), { intervalMs: 20 })
  }

  async close() {
    await this.powerOff()
    this.destroy()
  }

  /** Synchronous, so that it can run as this process exits. */
  destroy() {
    killAllWith(`RIG_HOST=${this.dir}`)
    for (const target of this.#mounts.splice(0)) spawnSync('umount', ['--lazy', target])
    fs.rmSync(this.dir, { recursive: true, force: true, maxRetries: 5 })
    openHosts.delete(this)
  }
}

/** @param {string} file */
const readText = (file) => (fs.existsSync(file) ? fs.readFileSync(file, 'utf8') : '')

/** @param {string} file */
const readJson = (file) => JSON.parse(fs.readFileSync(file, 'utf8'))

/**
 * @param {string} cache
 * @param {string} packed
 */
async function installOnceInto(cache, packed) {
  const host = new Host({ install: 'none' })
  try {
    await host.pm2(['install', packed])
    fs.cpSync(host.installDir, path.join(cache, 'files'), { recursive: true, verbatimSymlinks: true })
  } finally {
    await host.close()
  }
}

/**
 * @param {import('./scope.js').Scope} scope
 * @param {HostOptions} [options]
 */
async function startHost(scope, options = {}) {
  const { install = 'cached', start = true, apps = [] } = options
  const host = new Host(options)
  scope.after(() => host.close())
  if (install === 'cached') await host.linkCachedInstall()
  if (start) await host.start()
  if (start && apps.length > 0) await host.startApps(apps)
  return host
}

module.exports = { Host, startHost }
