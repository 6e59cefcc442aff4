'use strict'

const { ACCOUNT, REGION } = require('./instance.js')
const { ApiError, listParam } = require('./wire.js')

/**
 * @typedef {InstanceType<typeof import('./index.js').Aws>} Aws
 * @typedef {InstanceType<typeof import('./group.js').Group>} Group
 * @typedef {InstanceType<typeof import('./instance.js').Instance>} Instance
 * @typedef {Record<string, string>} Params
 */

const GROUP_ARN_PREFIX = `arn:aws:autoscaling:${REGION}:${ACCOUNT}:autoScalingGroup:1:autoScalingGroupName`
const TRANSITIONS = { launch: 'autoscaling:EC2_INSTANCE_LAUNCHING', terminate: 'autoscaling:EC2_INSTANCE_TERMINATING' }

/** @param {string} message */
const invalid = (message) => new ApiError(400, 'ValidationError', message)

/** @param {string} instanceId */
const noActiveAction = (instanceId) => invalid(`No active Lifecycle Action found with instance ID ${instanceId}`)

/** @type {import('./api.js').Operations} */
const AUTO_SCALING = {
  DescribeAutoScalingInstances(cloud, params) {
    const ids = listParam(params, 'InstanceIds')
    const found = cloud.instances.filter(({ id, group }) => group && (ids.length === 0 || ids.includes(id)))
    const { page, NextToken } = paginate(cloud, params, found)
    const AutoScalingInstances = page.map((instance) => ({
      ...describeMember(instance),
      AutoScalingGroupName: instance.group?.name,
      // This call shouts the word, and DescribeAutoScalingGroups does not.
      HealthStatus: instance.healthy ? 'HEALTHY' : 'UNHEALTHY',
    }))
    return { AutoScalingInstances, NextToken }
  },

  DescribeAutoScalingGroups(cloud, params) {
    const names = listParam(params, 'AutoScalingGroupNames')
    const found = cloud.groups.filter(({ name }) => names.length === 0 || names.includes(name))
    const { page, NextToken } = paginate(cloud, params, found)
    return { AutoScalingGroups: page.map((group) => describeGroup(cloud, group)), NextToken }
  },

  DescribeLifecycleHooks(cloud, params) {
    const group = namedGroup(cloud, params)
    const names = listParam(params, 'LifecycleHookNames')
    const LifecycleHooks = group.hooks
      .filter(({ name }) => names.length === 0 || names.includes(name))
      .map((hook) => ({
        LifecycleHookName: hook.name,
        AutoScalingGroupName: group.name,
        LifecycleTransition: TRANSITIONS[hook.on],
        NotificationTargetARN: hook.notifies ? `arn:aws:sqs:${REGION}:${ACCOUNT}:lifecycle-events` : undefined,
        HeartbeatTimeout: hook.timeoutSeconds,
        GlobalTimeout: hook.globalTimeout,
        DefaultResult: hook.defaultResult,
      }))
    return { LifecycleHooks }
  },

  CompleteLifecycleAction(cloud, params) {
    const result = params.LifecycleActionResult
    if (!['CONTINUE', 'ABANDON'].includes(result)) throw invalid(`'${result}' is not a valid LifecycleActionResult`)
    namedGroup(cloud, params).complete(waitingInstance(cloud, params), params.LifecycleHookName, result)
    return {}
  },

  RecordLifecycleActionHeartbeat(cloud, params) {
    namedGroup(cloud, params).heartbeat(waitingInstance(cloud, params), params.LifecycleHookName)
    return {}
  },
}

/**
 * @param {Aws} cloud
 * @param {Params} params
 */
function namedGroup(cloud, { AutoScalingGroupName }) {
  const group = cloud.groups.find(({ name }) => name === AutoScalingGroupName)
  if (!group) throw invalid(`AutoScalingGroup name not found - ${AutoScalingGroupName}`)
  return group
}

/**
 * As at AWS, any caller may act on any open action of any member.
 * @param {Aws} cloud
 * @param {Params} params
 */
function waitingInstance(cloud, { AutoScalingGroupName, InstanceId, LifecycleHookName }) {
  const instance = cloud.instances.find(({ id, group }) => id === InstanceId && group?.name === AutoScalingGroupName)
  if (!instance?.actions.has(LifecycleHookName)) throw noActiveAction(InstanceId)
  return instance
}

/**
 * @template T
 * @param {Aws} cloud
 * @param {Params} params
 * @param {T[]} items
 */
function paginate(cloud, { NextToken, MaxRecords = '50' }, items) {
  if (cloud.emptyFirstPage && !NextToken) return { page: [], NextToken: 'from-0' }
  const start = Number((NextToken ?? 'from-0').match(/^from-(\d+)$/)?.[1])
  if (Number.isNaN(start)) throw new ApiError(400, 'InvalidNextToken', `The token '${NextToken}' is invalid.`)
  const end = start + Math.min(cloud.pageSize, Number(MaxRecords))
  return { page: items.slice(start, end), NextToken: end < items.length ? `from-${end}` : undefined }
}

/** @param {Instance} instance */
function describeMember(instance) {
  return {
    InstanceId: instance.id,
    InstanceType: 'm5.large',
    AvailabilityZone: `${REGION}a`,
    LifecycleState: instance.state,
    HealthStatus: instance.healthy ? 'Healthy' : 'Unhealthy',
    ProtectedFromScaleIn: false,
  }
}

/**
 * @param {Aws} cloud
 * @param {Group} group
 */
function describeGroup(cloud, group) {
  const members = cloud.instances.filter((instance) => instance.group === group && !instance.state.startsWith('Warmed'))
  const environmentTag = { Key: 'elasticbeanstalk:environment-name', Value: group.beanstalkEnvironment }
  return {
    AutoScalingGroupName: group.name,
    AutoScalingGroupARN: `${GROUP_ARN_PREFIX}/${group.name}`,
    MinSize: 0,
    MaxSize: 1000,
    DesiredCapacity: members.length,
    DefaultCooldown: 300,
    AvailabilityZones: [`${REGION}a`],
    HealthCheckType: group.healthCheckType,
    SuspendedProcesses: group.suspendedProcesses.map((ProcessName) => ({ ProcessName, SuspensionReason: 'By a user' })),
    CreatedTime: '2026-01-01T00:00:00Z',
    LoadBalancerNames: group.classicBalancers,
    TargetGroupARNs: group.targetGroups.map(({ arn }) => arn),
    // AWS promises no order, so a caller that takes the first member gets the wrong one.
    Instances: members.map(describeMember).reverse(),
    Tags: group.beanstalkEnvironment ? [environmentTag] : [],
  }
}

module.exports = { AUTO_SCALING, GROUP_ARN_PREFIX, noActiveAction }
