'use strict'

const { randomUUID } = require('node:crypto')
const { Wait } = require('../wait.js')
const { Refusal } = require('./refusal.js')

const MAX_HEARTBEATS = 20
const MAX_WAIT_SECONDS = 6 * 3600

/**
 * @typedef {InstanceType<typeof import('./instance.js').Instance>} Instance
 * @typedef {'launch' | 'terminate'} Direction
 * @typedef {{ name: string, on: Direction, timeoutSeconds?: number, defaultResult?: string, notifies?: boolean,
 *   active?: boolean }} HookOptions
 * @typedef {Required<HookOptions> & { id: string }} Hook
 * @typedef {{ id: string, on: Direction, instances: Instance[], actions: Action[], status: string, startedAt: number }}
 *   Activity
 * @typedef {{ activity: Activity, hook: Hook, token: string, status: string, result?: string, heartbeats: number,
 *   wait: InstanceType<typeof Wait>, clientToken?: string }} Action
 */

/** A scaling group. Each hook holds a whole activity with one action, whose end releases all its instances. */
class ScalingGroup {
  id = 'asg-fleet'
  /** @type {Set<Instance>} */
  members = new Set()
  /** @type {Activity[]} newest first */
  activities = []
  /** A test may shorten it. */
  maxWaitSeconds = MAX_WAIT_SECONDS
  #ledger

  /**
   * @param {InstanceType<typeof import('../ledger.js').Ledger>} ledger
   * @param {HookOptions[]} hooks
   * @param {string[]} serverGroups
   */
  constructor(ledger, hooks, serverGroups) {
    this.#ledger = ledger
    this.serverGroups = serverGroups
    const defaults = { timeoutSeconds: 300, defaultResult: 'CONTINUE', notifies: false, active: true }
    /** @type {Hook[]} */
    this.hooks = hooks.map((hook, index) => ({ id: `ash-${index + 1}`, ...defaults, ...hook }))
  }

  /**
   * @param {Instance} instance
   * @param {string | undefined} state none takes it out of the group
   */
  move(instance, state) {
    instance.state = state
    if (state) this.members.add(instance)
    else this.members.delete(instance)
  }

  /**
   * @param {Direction} on
   * @param {Instance[]} instances
   */
  startActivity(on, instances) {
    const id = `asa-${randomUUID().slice(0, 8)}`
    /** @type {Activity} */
    const activity = { id, on, instances, actions: [], status: 'InProgress', startedAt: Date.now() }
    this.activities.unshift(activity)
    for (const hook of this.hooks.filter((candidate) => candidate.on === on && candidate.active)) {
      const wait = new Wait(hook.timeoutSeconds, () => this.#expire(action))
      /** @type {Action} */
      const action = { activity, hook, token: randomUUID().toUpperCase(), status: 'Pending', heartbeats: 0, wait }
      activity.actions.push(action)
    }
    for (const instance of instances) {
      this.move(instance, on === 'launch' ? 'Pending:Wait' : 'Removing:Wait')
      if (on === 'launch') instance.addedBy = id
    }
    this.#finishIfResolved(activity)
    return activity
  }

  /**
   * A repeat that carries the first call's client token succeeds, and changes nothing.
   * @param {{ hookId: string, token: string, result: string, clientToken?: string }} call
   */
  complete({ hookId, token, result, clientToken }) {
    if (clientToken && this.#action(hookId, token)?.clientToken === clientToken) return
    const action = this.#pendingAction(hookId, token)
    action.clientToken = clientToken
    this.#ledger.completions.push(eventFor(action, result))
    this.#resolve(action, 'Completed', result)
  }

  /**
   * The real service may add the time to the deadline. Counting it from now is the harder case for a client.
   * @param {{ hookId: string, token: string, seconds: number }} call
   */
  heartbeat({ hookId, token, seconds }) {
    const action = this.#pendingAction(hookId, token)
    if (action.heartbeats >= MAX_HEARTBEATS) {
      throw new Refusal(400, 'LifecycleAction.RecordTimesExceeded', 'This action has had all its heartbeats.')
    }
    if (Date.now() + seconds * 1000 > action.activity.startedAt + this.maxWaitSeconds * 1000) {
      throw new Refusal(400, 'LifecycleAction.TimeExceeded', 'This heartbeat would outlast the longest wait.')
    }
    action.heartbeats += 1
    action.wait.restart(seconds)
    this.#ledger.heartbeats.push(eventFor(action))
  }

  /**
   * Ends the instance's scale-in as another party's ROLLBACK would.
   * @param {Instance} instance
   */
  rollBack(instance) {
    const action = this.#actions().find(
      ({ status, activity }) =>
        status === 'Pending' && activity.on === 'terminate' && activity.instances.includes(instance),
    )
    if (action) this.#resolve(action, 'Completed', 'ROLLBACK')
    this.move(instance, 'InService')
  }

  #actions() {
    return this.activities.flatMap(({ actions }) => actions)
  }

  /** @type {(hookId: string, token: string) => Action | undefined} */
  #action = (hookId, token) => this.#actions().find((action) => action.hook.id === hookId && action.token === token)

  /** @type {(hookId: string, token: string) => Action} */
  #pendingAction = (hookId, token) => {
    const action = this.#action(hookId, token)
    if (action?.status === 'Pending') return action
    throw new Refusal(400, 'LifecycleHookIdAndLifecycleActionToken.Invalid', 'No such action is running.')
  }

  /** @param {Action} action */
  #expire(action) {
    this.#ledger.expirations.push(eventFor(action, action.hook.defaultResult))
    this.#resolve(action, 'Timeout', action.hook.defaultResult)
  }

  /**
   * @param {Action} action
   * @param {string} status
   * @param {string} result
   */
  #resolve(action, status, result) {
    const { activity } = action
    const endsTheOthers = activity.on === 'terminate' && result !== 'CONTINUE'
    for (const ended of endsTheOthers ? activity.actions.filter(isPending) : [action]) {
      ended.wait.cancel()
      Object.assign(ended, { status, result })
    }
    this.#finishIfResolved(activity)
  }

  /** @param {Activity} activity */
  #finishIfResolved(activity) {
    if (activity.actions.some(isPending)) return
    const results = activity.actions.map(({ result }) => result)
    const isLaunch = activity.on === 'launch'
    const stays = isLaunch ? results.every((result) => result === 'CONTINUE') : results.includes('ROLLBACK')
    activity.status = stays === isLaunch ? 'Successful' : 'Failed'
    for (const instance of activity.instances.filter((member) => this.members.has(member))) {
      this.move(instance, stays ? 'InService' : undefined)
    }
  }
}

/** @param {Action} action */
const isPending = (action) => action.status === 'Pending'

/** @type {(action: Action, result?: string) => import('../ledger.js').HookEvent} */
const eventFor = ({ hook, activity }, result) => ({
  hook: hook.name,
  instanceIds: activity.instances.map(({ id }) => id),
  ...(result && { result }),
  at: Date.now(),
})

module.exports = { ScalingGroup }
