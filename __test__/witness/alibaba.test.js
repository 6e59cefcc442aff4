'use strict'

// Alibaba Cloud's own Python SDKs drive the stand-in, so that it does not merely share the module's mistakes.
// PYTHON names an interpreter that has alibaba-requirements.txt installed.

const assert = require('node:assert/strict')
const { spawn } = require('node:child_process')
const path = require('node:path')
const readline = require('node:readline')
const { test } = require('node:test')
const { startAlibaba } = require('../stand-in/alibaba')
const { REGION } = require('../stand-in/alibaba/account.js')

const region = { region_id: REGION }

/** A stand-in, and a function that calls it through the SDKs. */
async function startWitness(t, options) {
  const cloud = await startAlibaba(t, options)
  const python = spawn(process.env.PYTHON ?? 'python3', [path.join(__dirname, 'alibaba_sdk.py'), cloud.url], {
    // No inherited credentials or proxies.
    env: { PATH: process.env.PATH, ALIBABA_CLOUD_ECS_METADATA_DISABLED: 'true' },
    stdio: ['pipe', 'pipe', 'inherit'],
  })
  t.after(() => python.kill())
  const replies = readline.createInterface(python.stdout)[Symbol.asyncIterator]()
  const roleKey = cloud.account.issueKey({ lifetimeSeconds: 3600 })

  async function sdk(method, args, key = roleKey) {
    python.stdin.write(`${JSON.stringify({ method, arguments: args, key })}\n`)
    const { value, done } = await replies.next()
    assert.ok(!done, `Python ended during ${method}`)
    return JSON.parse(value)
  }
  return { cloud, sdk }
}

const addInstances = (cloud, length) => Promise.all(Array.from({ length }, () => cloud.addInstance()))
const idsOf = (instances) => instances.map(({ id }) => id)

test('the ESS SDK finds a shared action, extends it 20 times and completes it', async (t) => {
  const { cloud, sdk } = await startWitness(t, { serverGroups: ['sgp-web'] })
  const instances = await addInstances(cloud, 2)
  cloud.scaleIn(...instances)

  const described = await sdk('ess.describe_scaling_instances', {
    ...region,
    instance_ids: [instances[0].id, 'i-none'],
  })
  assert.equal(described.TotalCount, 1)
  const [{ InstanceId, ScalingGroupId, LifecycleState, HealthStatus }] = described.ScalingInstances
  assert.deepEqual([InstanceId, LifecycleState, HealthStatus], [instances[0].id, 'Removing:Wait', 'Healthy'])
  const group = { ...region, scaling_group_id: ScalingGroupId }

  const { ScalingGroups } = await sdk('ess.describe_scaling_groups', { ...region, scaling_group_ids: [ScalingGroupId] })
  assert.equal(ScalingGroups[0].ServerGroups[0].ServerGroupId, 'sgp-web')

  const { LifecycleHooks } = await sdk('ess.describe_lifecycle_hooks', group)
  const { LifecycleHookId, ...hook } = LifecycleHooks[1]
  assert.deepEqual(hook, {
    LifecycleHookName: 'pm2-terminate',
    LifecycleTransition: 'SCALE_IN',
    LifecycleHookStatus: 'Active',
    HeartbeatTimeout: 300,
    DefaultResult: 'CONTINUE',
    NotificationArn: 'acs:ess:cn-hangzhou:1000000000000001:null/null',
    ScalingGroupId,
  })

  const { ScalingActivities } = await sdk('ess.describe_scaling_activities', { ...group, status_code: 'InProgress' })
  const pending = { scaling_activity_id: ScalingActivities[0].ScalingActivityId, lifecycle_action_status: 'Pending' }
  const [action] = (await sdk('ess.describe_lifecycle_actions', pending)).LifecycleActions
  assert.deepEqual([action.LifecycleHookId, action.InstanceIds], [LifecycleHookId, idsOf(instances)])

  const ids = { lifecycle_hook_id: LifecycleHookId, lifecycle_action_token: action.LifecycleActionToken }
  const heartbeat = (seconds) => sdk('ess.record_lifecycle_action_heartbeat', { ...ids, heartbeat_timeout: seconds })
  assert.equal((await heartbeat(29)).refused, 'InvalidParameter')
  for (let sent = 0; sent < 20; sent++) assert.ok((await heartbeat(30)).RequestId)
  assert.equal((await heartbeat(30)).refused, 'LifecycleAction.RecordTimesExceeded')

  const complete = (client_token) =>
    sdk('ess.complete_lifecycle_action', { ...ids, lifecycle_action_result: 'ROLLBACK', client_token })
  assert.ok((await complete('first')).RequestId)
  assert.ok((await complete('first')).RequestId)
  assert.equal((await complete('second')).refused, 'LifecycleHookIdAndLifecycleActionToken.Invalid')
  assert.equal(cloud.completions.length, 1)
  assert.deepEqual(
    instances.map(({ state }) => state),
    ['InService', 'InService'],
  )
  assert.deepEqual((await sdk('ess.describe_lifecycle_actions', pending)).LifecycleActions, [])
})

test('the SDKs page through members and tags', async (t) => {
  const { cloud, sdk } = await startWitness(t)
  const ids = idsOf(await addInstances(cloud, 30))

  const members = []
  for (const page_number of [1, 2, 3]) {
    const page = await sdk('ess.describe_scaling_instances', { ...region, page_number })
    assert.deepEqual([page.TotalCount, page.PageNumber, page.PageSize], [30, page_number, 10])
    members.push(...page.ScalingInstances.map(({ InstanceId }) => InstanceId))
  }
  assert.deepEqual(members.toSorted(), ids)

  const resources = { ...region, resource_type: 'instance', resource_id: ids }
  const awkward = "a b+c*~'(é)/:="
  for (const value of ['replaced', awkward])
    await sdk('ecs.tag_resources', { ...resources, tag: [{ key: 'mark', value }] })
  const marks = { ...resources, tag: [{ key: 'mark' }] }
  const first = await sdk('ecs.list_tag_resources', marks)
  const last = await sdk('ecs.list_tag_resources', { ...marks, next_token: first.NextToken })
  assert.equal(last.NextToken, '')
  assert.deepEqual(
    [...first.TagResources.TagResource, ...last.TagResources.TagResource],
    ids.map((id) => ({ ResourceId: id, ResourceType: 'instance', TagKey: 'mark', TagValue: awkward })),
  )
})

test('the SDKs are refused for a wrong secret, an old key, a missing permission and throttling', async (t) => {
  const { cloud, sdk } = await startWitness(t)
  const describe = (key) => sdk('ess.describe_scaling_instances', region, key)
  const put = (key) => sdk('oss.put_object', { bucket: 'claims', key: 'fleet/a', body: 'x' }, key)
  const codes = async (key) => [(await describe(key)).refused, (await put(key)).refused]

  const longTermKey = cloud.account.issueKey()
  assert.deepEqual(await codes(longTermKey), [undefined, undefined])
  assert.deepEqual(await codes({ ...longTermKey, secret: 'wrong' }), ['SignatureDoesNotMatch', 'SignatureDoesNotMatch'])
  const oldKey = cloud.account.issueKey({ lifetimeSeconds: -1 })
  assert.deepEqual(await codes(oldKey), ['InvalidSecurityToken.Expired', 'SecurityTokenExpired'])

  cloud.faults.add('*', 'throttled', { times: 1 })
  assert.deepEqual(await describe(), { refused: 'Throttling', status: 400 })

  const Statement = [{ Effect: 'Allow', Action: 'oss:PutObject', Resource: 'acs:oss:*:*:claims/other/*' }]
  cloud.account.policy = { Version: '1', Statement }
  assert.deepEqual(await codes(), ['Forbidden.RAM', 'AccessDenied'])
})

test('the OSS SDK loses a second conditional write, except on a versioned bucket', async (t) => {
  const { cloud, sdk } = await startWitness(t)
  const object = { bucket: 'claims', key: "fleet/web/a%20b c+'é'/20260102T030405Z" }
  const claim = (body) => sdk('oss.put_object', { ...object, body, forbid_overwrite: true })

  assert.deepEqual(await sdk('oss.get_object', object), { refused: 'NoSuchKey', status: 404 })
  assert.deepEqual(await claim('first'), { versioned: false })
  assert.deepEqual(await claim('second'), { refused: 'FileAlreadyExists', status: 409 })
  assert.deepEqual(await sdk('oss.get_object', object), { body: 'first' })
  assert.deepEqual([...cloud.claims.keys()], [object.key])

  cloud.versioning = 'enabled'
  assert.deepEqual(await claim('third'), { versioned: true })
  assert.deepEqual(await sdk('oss.get_object', object), { body: 'third' })
})
