'use strict'

const { Wait } = require('../wait.js')
const { ACCOUNT, REGION } = require('./instance.js')

/**
 * @typedef {InstanceType<typeof import('./instance.js').Instance>} Instance
 *
 * @typedef {object} Hook
 * @property {string} name
 * @property {'launch' | 'terminate'} on
 * @property {number} [timeoutSeconds] may be far below the 30 s that AWS allows, to keep tests short
 * @property {number} [globalTimeout] the seconds after which heartbeats no longer hold the instance
 * @property {string} [defaultResult]
 * @property {boolean} [notifies] whether it has a notification target
 *
 * @typedef {object} GroupOptions
 * @property {Hook[]} [hooks]
 * @property {number} [globalTimeout] for each hook that states none
 * @property {string[]} [targetGroups]
 * @property {string} [protocol] of the target groups
 * @property {string} [healthCheckType] such as `EBS,ELB`
 * @property {string[]} [suspendedProcesses]
 * @property {number} [deregistrationDelaySeconds]
 * @property {string[]} [classicBalancers]
 * @property {string} [beanstalkEnvironment]
 */

/** @type {Hook[]} */
const DEFAULT_HOOKS = [
  { name: 'pm2-launch', on: 'launch' },
  { name: 'pm2-terminate', on: 'terminate' },
]

/** An Auto Scaling group: it moves instances between states, and holds them while any hook's action is open. */
class Group {
  #ledger

  /**
   * @param {InstanceType<typeof import('../ledger.js').Ledger>} ledger
   * @param {string} name
   * @param {GroupOptions} options
   */
  constructor(ledger, name, { hooks = DEFAULT_HOOKS, targetGroups = [], ...options }) {
    this.#ledger = ledger
    this.name = name
    this.hooks = hooks.map(({ timeoutSeconds = 300, ...hook }) => ({
      timeoutSeconds,
      globalTimeout: options.globalTimeout ?? Math.min(timeoutSeconds * 100, 48 * 3600),
      defaultResult: 'ABANDON',
      ...hook,
    }))
    this.targetGroups = targetGroups.map((targetGroup) => ({
      arn: `arn:aws:elasticloadbalancing:${REGION}:${ACCOUNT}:targetgroup/${targetGroup}/73e2d6bc24d8a067`,
      protocol: options.protocol ?? 'HTTP',
      deregistrationDelaySeconds: options.deregistrationDelaySeconds ?? 300,
      targets: /** @type {Set<string>} */ (new Set()),
    }))
    this.classicBalancers = options.classicBalancers ?? []
    this.healthCheckType = options.healthCheckType ?? 'EC2'
    this.suspendedProcesses = options.suspendedProcesses ?? []
    this.beanstalkEnvironment = options.beanstalkEnvironment
  }

  /** @param {Instance} instance */
  putInService(instance) {
    this.takeOutOfService(instance, 'InService', 'InService')
    for (const { targets } of this.targetGroups) targets.add(instance.id)
  }

  /**
   * Ends the open actions and deregisters the instance.
   * @param {Instance} instance
   * @param {string} state
   * @param {string | undefined} targetState
   */
  takeOutOfService(instance, state, targetState) {
    for (const wait of instance.actions.values()) wait.cancel()
    instance.actions.clear()
    for (const { targets } of this.targetGroups) targets.delete(instance.id)
    Object.assign(instance, { state, targetState })
  }

  /** @param {Instance} instance */
  launch(instance) {
    this.takeOutOfService(instance, 'Pending:Wait', 'InService')
    this.#hold(instance, 'launch', (result) =>
      result === 'ABANDON' ? this.beginTermination(instance) : this.putInService(instance),
    )
  }

  /** @param {Instance} instance */
  beginTermination(instance) {
    this.takeOutOfService(instance, 'Terminating', 'Terminated')
  }

  /** @param {Instance} instance */
  terminate(instance) {
    const isWarm = instance.state.startsWith('Warmed:')
    const prefix = isWarm ? 'Warmed:' : ''
    this.takeOutOfService(instance, `${prefix}Terminating:Wait`, `${prefix}Terminated`)
    this.#hold(instance, 'terminate', () => (instance.state = `${prefix}Terminating:Proceed`))
  }

  /**
   * @param {Instance} instance
   * @param {Hook['on']} transition one wait state serves both kinds of hook
   */
  moveToWarmPool(instance, transition) {
    this.takeOutOfService(instance, 'Warmed:Pending:Wait', 'Warmed:Running')
    this.#hold(instance, transition, (result) => {
      if (result === 'ABANDON') this.takeOutOfService(instance, 'Warmed:Terminating', 'Warmed:Terminated')
      else instance.state = 'Warmed:Running'
    })
  }

  /**
   * @param {Instance} instance
   * @param {Hook['on']} transition
   * @param {Instance['proceed']} proceed
   */
  #hold(instance, transition, proceed) {
    instance.proceed = proceed
    for (const hook of this.hooks.filter(({ on }) => on === transition)) {
      const { name, timeoutSeconds, globalTimeout, defaultResult } = hook
      const expire = () => this.#endAction(instance, name, defaultResult, this.#ledger.expirations)
      instance.actions.set(name, new Wait(timeoutSeconds, expire, globalTimeout))
    }
    if (instance.actions.size === 0) proceed('CONTINUE')
  }

  /**
   * @param {Instance} instance
   * @param {string} hook
   * @param {string} result
   */
  complete(instance, hook, result) {
    this.#endAction(instance, hook, result, this.#ledger.completions)
  }

  /**
   * @param {Instance} instance
   * @param {string} hook
   */
  heartbeat(instance, hook) {
    instance.actions.get(hook)?.restart(Number(this.hooks.find(({ name }) => name === hook)?.timeoutSeconds))
    this.#ledger.heartbeats.push({ hook, instanceIds: [instance.id], at: Date.now() })
  }

  /**
   * @param {Instance} instance
   * @param {string} hook
   * @param {string} result `ABANDON` ends the other hooks' actions too
   * @param {import('../ledger.js').HookEvent[]} record
   */
  #endAction(instance, hook, result, record) {
    record.push({ hook, instanceIds: [instance.id], result, at: Date.now() })
    for (const [name, wait] of instance.actions) {
      if (name !== hook && result !== 'ABANDON') continue
      wait.cancel()
      instance.actions.delete(name)
    }
    if (instance.actions.size === 0) instance.proceed(result)
  }
}

module.exports = { Group }
