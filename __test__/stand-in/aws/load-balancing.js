'use strict'

const { ApiError, listParam } = require('./wire.js')

/** @typedef {InstanceType<typeof import('./index.js').Aws>} Aws */

const APPLICATION_ATTRIBUTES = { 'load_balancing.algorithm.type': 'round_robin', 'slow_start.duration_seconds': 0 }
const NETWORK_ATTRIBUTES = {
  'deregistration_delay.connection_termination.enabled': false,
  'preserve_client_ip.enabled': true,
  'proxy_protocol_v2.enabled': false,
}

/** @type {import('./api.js').Operations} */
const LOAD_BALANCING = {
  DeregisterTargets(cloud, params) {
    const { targets } = namedTargetGroup(cloud, params)
    for (const id of namedTargets(cloud, params)) targets.delete(id)
    return {}
  },

  RegisterTargets(cloud, params) {
    const { targets } = namedTargetGroup(cloud, params)
    for (const id of namedTargets(cloud, params)) targets.add(id)
    return {}
  },

  DescribeTargetGroupAttributes(cloud, params) {
    const { protocol, deregistrationDelaySeconds } = namedTargetGroup(cloud, params)
    const attributes = {
      'stickiness.enabled': false,
      'deregistration_delay.timeout_seconds': deregistrationDelaySeconds,
      ...(protocol.startsWith('HTTP') ? APPLICATION_ATTRIBUTES : NETWORK_ATTRIBUTES),
    }
    return { Attributes: Object.entries(attributes).map(([Key, Value]) => ({ Key, Value })) }
  },
}

/**
 * @param {Aws} cloud
 * @param {Record<string, string>} params
 */
function namedTargetGroup(cloud, { TargetGroupArn }) {
  const found = cloud.groups.flatMap(({ targetGroups }) => targetGroups).find(({ arn }) => arn === TargetGroupArn)
  if (!found) throw new ApiError(400, 'TargetGroupNotFound', `Target groups '${TargetGroupArn}' not found`)
  return found
}

/**
 * @param {Aws} cloud
 * @param {Record<string, string>} params
 */
function namedTargets(cloud, params) {
  const ids = listParam(params, 'Targets', 'Id')
  const unknown = ids.find((id) => !cloud.instances.some((instance) => instance.id === id))
  if (unknown) throw new ApiError(400, 'InvalidTarget', `The following targets are not valid: '${unknown}'`)
  return ids
}

module.exports = { LOAD_BALANCING }
