'use strict'

// A stateful Alibaba Cloud on loopback: instance metadata, one scaling group, instance tags and one bucket.

const { Ledger } = require('../ledger.js')
const { serve } = require('../serve.js')
const { Account } = require('./account.js')
const { answerApi } = require('./gateway.js')
const { Instance } = require('./instance.js')
const { BUCKET } = require('./oss.js')
const { ScalingGroup } = require('./scaling-group.js')

/**
 * @typedef {import('../../rig/scope.js').Scope} Scope
 * @typedef {InstanceType<typeof Instance>} Member
 * @typedef {object} CloudOptions
 * @property {import('./scaling-group.js').HookOptions[]} [hooks]
 * @property {string[]} [serverGroups] the load balancer server groups that the scaling group feeds
 * @property {'enabled' | 'suspended'} [versioning] of the bucket
 */

/** @type {import('./scaling-group.js').HookOptions[]} */
const DEFAULT_HOOKS = [
  { name: 'pm2-launch', on: 'launch' },
  { name: 'pm2-terminate', on: 'terminate' },
]

class AlibabaCloud extends Ledger {
  provider = 'alibaba'
  url = ''
  claimStore = `oss://${BUCKET}/fleet`
  account = new Account()
  /** @type {Map<string, Member>} */
  instances = new Map()
  /** @type {Set<string>} */
  usedNonces = new Set()
  #scope

  /**
   * @param {Scope} scope
   * @param {CloudOptions} options
   */
  constructor(scope, { hooks = DEFAULT_HOOKS, serverGroups = [], versioning }) {
    super()
    this.#scope = scope
    this.group = new ScalingGroup(this, hooks, serverGroups)
    this.versioning = versioning
  }

  /**
   * Adds an instance in service. Ids ascend in order of creation.
   * @param {{ id?: string, inGroup?: boolean } & import('./instance.js').InstanceOptions} [options]
   */
  async addInstance({
    id = `i-bp1${String(this.instances.size + 1).padStart(17, '0')}`,
    inGroup = true,
    ...rest
  } = {}) {
    const instance = new Instance(id, this.account, rest)
    this.instances.set(id, instance)
    const metadataUrl = await serve(this.#scope, (request) => instance.answerMetadata(request))
    instance.settings = { cloud: this.provider, metadata_url: metadataUrl, api_url: this.url }
    if (inGroup) {
      instance.tags.set('acs:autoscaling:scalingGroupId', this.group.id)
      this.group.move(instance, 'InService')
    }
    return instance
  }

  /** @param {Member[]} instances one activity, which waits on the scale-out hooks */
  launch(...instances) {
    return this.group.startActivity('launch', instances)
  }

  /** @param {Member[]} instances one activity, which waits on the scale-in hooks */
  scaleIn(...instances) {
    return this.group.startActivity('terminate', instances)
  }

  /** @param {Member} instance the rest of its activity returns with it */
  returnToService(instance) {
    this.group.rollBack(instance)
  }

  /** @param {Member} instance a waiting action goes on listing it */
  remove(instance) {
    this.group.move(instance, undefined)
  }
}

/**
 * @param {Scope} scope
 * @param {CloudOptions} [options]
 */
async function startAlibaba(scope, options = {}) {
  const cloud = new AlibabaCloud(scope, options)
  cloud.url = await serve(scope, (request) => answerApi(cloud, request))
  return cloud
}

module.exports = { AlibabaCloud, startAlibaba }
