'use strict'

// Auto Scaling, API version 2022-02-22.

const { resourceName, timeText } = require('./account.js')
const {
  integer,
  invalid,
  list,
  pageByNumber,
  pageByToken,
  passes,
  requireRegion,
  required,
} = require('./parameters.js')

const PAGE = { max: 50, fallback: 10 }

/** @param {number} epochMs */
const minuteText = (epochMs) => timeText(epochMs).replace(/:\d\dZ$/, 'Z')

/** @type {import('./rpc.js').Service['actions']} */
const actions = {
  DescribeScalingInstances({ group }, params) {
    requireRegion(params)
    const ids = list(params, 'InstanceIds')
    const states = list(params, 'LifecycleStates')
    const instances = [...group.members]
      .map((instance) => ({
        InstanceId: instance.id,
        ScalingGroupId: group.id,
        LifecycleState: String(instance.state),
        HealthStatus: instance.healthy ? 'Healthy' : 'Unhealthy',
        CreatedTime: timeText(instance.createdAt),
        CreationTime: minuteText(instance.createdAt),
        ScalingActivityId: instance.addedBy,
      }))
      .filter((entry) => passes(ids, entry.InstanceId) && passes(params.ScalingGroupId, group.id))
      .filter((entry) => passes(states, entry.LifecycleState) && passes(params.LifecycleState, entry.LifecycleState))
      .filter((entry) => passes(params.HealthStatus, entry.HealthStatus))
    // Newest first, so that a client cannot take the first one for the lowest id.
    return pageByNumber(params, 'ScalingInstances', instances.toReversed(), { ...PAGE, max: 100 })
  },

  DescribeScalingGroups({ group }, params) {
    requireRegion(params)
    const entry = {
      ScalingGroupId: group.id,
      ScalingGroupName: 'fleet',
      LifecycleState: 'Active',
      LoadBalancerIds: [],
      ServerGroups: group.serverGroups.map((id) => ({ ServerGroupId: id, Type: 'ALB', Port: 80, Weight: 100 })),
    }
    return pageByNumber(params, 'ScalingGroups', passes(list(params, 'ScalingGroupIds'), group.id) ? [entry] : [], PAGE)
  },

  DescribeScalingActivities({ group }, params) {
    requireRegion(params)
    const ids = list(params, 'ScalingActivityIds')
    if (Boolean(params.ScalingGroupId) === ids.length > 0) throw invalid('ScalingGroupId or ScalingActivityIds')
    const activities = group.activities
      .filter(({ id, status }) => passes(ids, id) && passes(params.StatusCode, status))
      .filter(() => passes(params.ScalingGroupId, group.id))
      .map(({ id, status, startedAt }) => ({
        ScalingActivityId: id,
        ScalingGroupId: group.id,
        StatusCode: status,
        StartTime: minuteText(startedAt),
      }))
    return pageByNumber(params, 'ScalingActivities', activities, PAGE)
  },

  DescribeLifecycleActions({ group }, params) {
    const activityId = required(params, 'ScalingActivityId')
    const found = (group.activities.find(({ id }) => id === activityId)?.actions ?? [])
      .filter(({ status }) => passes(params.LifecycleActionStatus, status))
      .map(({ activity, hook, token, status, result }) => ({
        LifecycleHookId: hook.id,
        LifecycleActionToken: token,
        LifecycleActionStatus: status,
        LifecycleActionResult: result,
        InstanceIds: activity.instances.map(({ id }) => id),
      }))
    const MaxResults = integer(params, 'MaxResults', PAGE)
    const { page, NextToken } = pageByToken(params, found, MaxResults)
    return { LifecycleActions: page, MaxResults, NextToken, TotalCount: found.length }
  },

  DescribeLifecycleHooks({ group }, params) {
    const hooks = group.hooks
      .filter(({ name }) => passes(params.LifecycleHookName, name) && passes(params.ScalingGroupId, group.id))
      .map((hook) => ({
        LifecycleHookId: hook.id,
        LifecycleHookName: hook.name,
        ScalingGroupId: group.id,
        LifecycleTransition: hook.on === 'launch' ? 'SCALE_OUT' : 'SCALE_IN',
        HeartbeatTimeout: hook.timeoutSeconds,
        DefaultResult: hook.defaultResult,
        LifecycleHookStatus: hook.active ? 'Active' : 'InActive',
        NotificationArn: hook.notifies ? resourceName('mns', `queue/${hook.name}`) : resourceName('ess', 'null/null'),
      }))
    return pageByNumber(params, 'LifecycleHooks', hooks, { ...PAGE, fallback: 50 })
  },

  CompleteLifecycleAction({ group }, params) {
    // Sources disagree on the result that applies when none is given, so the stand-in insists on one.
    const result = required(params, 'LifecycleActionResult')
    if (!['CONTINUE', 'ABANDON', 'ROLLBACK'].includes(result)) throw invalid('LifecycleActionResult')
    const clientToken = params.ClientToken
    if (!/^[ -~]{0,64}$/.test(clientToken ?? '')) throw invalid('ClientToken')
    const hookId = required(params, 'LifecycleHookId')
    group.complete({ hookId, token: required(params, 'LifecycleActionToken'), result, clientToken })
    return {}
  },

  // The lower-case names are the real service's.
  RecordLifecycleActionHeartbeat({ group }, params) {
    group.heartbeat({
      hookId: required(params, 'lifecycleHookId'),
      token: required(params, 'lifecycleActionToken'),
      seconds: integer(params, 'heartbeatTimeout', { min: 30, max: 21_600, fallback: 600 }),
    })
    return {}
  },
}

/** @type {import('./rpc.js').Service} */
const ess = { name: 'ess', version: '2022-02-22', actions, resources: () => ['*'] }

module.exports = { ess }
