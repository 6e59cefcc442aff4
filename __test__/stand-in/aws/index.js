'use strict'

// A stateful AWS on loopback. It exists because no public emulator holds an instance in a hook's wait state.

const { Ledger } = require('../ledger.js')
const { serve } = require('../serve.js')
const { answerApi } = require('./api.js')
const { Group } = require('./group.js')
const { answerMetadata } = require('./imds.js')
const { Instance } = require('./instance.js')
const { BUCKET } = require('./s3.js')

/**
 * @typedef {import('../../rig/scope.js').Scope} Scope
 * @typedef {import('./group.js').GroupOptions} GroupOptions
 * @typedef {InstanceType<typeof Group>} Group
 * @typedef {InstanceType<typeof Instance>} Instance
 *
 * @typedef {object} AccountOptions
 * @property {number} [pageSize] forces short pages
 * @property {boolean} [emptyFirstPage] each list begins with a page that holds only its `NextToken`
 * @property {boolean} [sseKms] the bucket encrypts with a customer's KMS key
 */

class Aws extends Ledger {
  provider = 'aws'
  url = ''
  claimStore = `s3://${BUCKET}/fleet`
  /** @type {Group[]} */
  groups = []
  /** @type {Instance[]} */
  instances = []
  /** @type {import('../policy.js').Policy | undefined} of the instances' role; without one, everything is allowed */
  policy
  #scope

  /**
   * @param {Scope} scope
   * @param {GroupOptions & AccountOptions} options also for the first group
   */
  constructor(scope, options) {
    super()
    this.#scope = scope
    this.pageSize = options.pageSize ?? 50
    this.emptyFirstPage = options.emptyFirstPage ?? false
    this.sseKms = options.sseKms ?? false
    this.group = this.addGroup('web-fleet', options)
  }

  /**
   * @param {string} name
   * @param {GroupOptions} [options]
   */
  addGroup(name, options = {}) {
    const group = new Group(this, name, options)
    this.groups.push(group)
    return group
  }

  /**
   * Adds an instance, in service, with a metadata service of its own.
   * @param {{ id?: string, inGroup?: boolean, group?: Group | string }} [options]
   */
  async addInstance({ id, inGroup = true, group = this.group } = {}) {
    const instance = new Instance(id ?? `i-0a${String(this.instances.length + 1).padStart(15, '0')}`, this.url)
    this.instances.push(instance)
    if (inGroup) this.attach(instance, group)
    instance.metadataUrl = await serve(this.#scope, (request) => answerMetadata(instance, request))
    return instance
  }

  /**
   * Puts an instance in service in a group. Beanstalk moves instances so at the end of an immutable update.
   * @param {Instance} instance
   * @param {Group | string} group
   */
  attach(instance, group) {
    instance.group = this.groups.find((candidate) => candidate === group || candidate.name === group)
    groupOf(instance).putInService(instance)
  }

  /** @param {Instance[]} instances */
  launch(...instances) {
    for (const instance of instances) groupOf(instance).launch(instance)
  }

  /**
   * The first half of a scale-in: metadata says `Terminated` while the load balancer drains.
   * @param {Instance} instance
   */
  beginScaleIn(instance) {
    groupOf(instance).beginTermination(instance)
  }

  /** @param {Instance[]} instances */
  scaleIn(...instances) {
    for (const instance of instances) groupOf(instance).terminate(instance)
  }

  /**
   * A new instance's way into the pool, which runs the launch hooks. `launch` takes it out again.
   * @param {Instance} instance
   */
  enterWarmPool(instance) {
    groupOf(instance).moveToWarmPool(instance, 'launch')
  }

  /** @param {Instance} instance */
  returnToWarmPool(instance) {
    groupOf(instance).moveToWarmPool(instance, 'terminate')
  }

  /** @param {Instance} instance */
  standby(instance) {
    groupOf(instance).takeOutOfService(instance, 'Standby', 'Standby')
  }

  /** @param {Instance} instance */
  detach(instance) {
    groupOf(instance).takeOutOfService(instance, 'Detached', 'Detached')
    instance.group = undefined
  }

  /** @param {Instance} instance */
  returnToService(instance) {
    groupOf(instance).putInService(instance)
  }

  /**
   * Drops an instance from every list, with no hook and no word in its metadata.
   * @param {Instance} instance
   */
  remove(instance) {
    groupOf(instance).takeOutOfService(instance, 'Terminated', instance.targetState)
    instance.group = undefined
  }

  /**
   * Whether any target group sends traffic to the instance.
   * @param {Instance} instance
   */
  isRegistered(instance) {
    return this.groups.some(({ targetGroups }) => targetGroups.some(({ targets }) => targets.has(instance.id)))
  }
}

/** @param {Instance} instance */
function groupOf(instance) {
  if (!instance.group) throw new Error(`${instance.id} is in no group`)
  return instance.group
}

/**
 * @param {Scope} scope
 * @param {ConstructorParameters<typeof Aws>[1]} [options]
 */
async function startAws(scope, options = {}) {
  const cloud = new Aws(scope, options)
  cloud.url = await serve(scope, (request) => answerApi(cloud, request))
  return cloud
}

module.exports = { Aws, startAws }
