'use strict'

const { ApiError, listParam } = require('./wire.js')

/** @typedef {InstanceType<typeof import('./index.js').Aws>} Aws */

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
    const { deregistrationDelaySeconds } = namedTargetGroup(cloud, params)
    const Attributes = [
      { Key: 'stickiness.enabled', Value: false },
      { Key: 'deregistration_delay.timeout_seconds', Value: deregistrationDelaySeconds },
    ]
    return { Attributes }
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
