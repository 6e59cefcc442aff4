'use strict'

// What each call needs from the role's policy, with what the service then asks of others in the caller's name.

const { allows } = require('../policy.js')
const { GROUP_ARN_PREFIX } = require('./auto-scaling.js')
const { ACCOUNT, REGION } = require('./instance.js')
const { ApiError } = require('./wire.js')

/**
 * @typedef {InstanceType<typeof import('./index.js').Aws>} Aws
 * @typedef {import('../ledger.js').Call} Call
 * @typedef {import('../policy.js').Access} Access
 */

const KMS_KEY = `arn:aws:kms:${REGION}:${ACCOUNT}:key/1234abcd-12ab-34cd-56ef-1234567890ab`
const READS_TO_REGISTER = ['DescribeInstances', 'DescribeInternetGateways', 'DescribeSubnets', 'DescribeVpcs']

/**
 * @param {Aws} cloud
 * @param {string} service
 * @param {Call} call
 */
function authorize(cloud, service, call) {
  const { policy } = cloud
  if (!policy) return
  const isAllowed = (/** @type {Access} */ access) => policy.Version === '2012-10-17' && allows(policy, access)
  const missing = accessesOf(cloud, service, call).find((access) => !isAllowed(access))
  if (missing) throw denial(service, call.caller, missing)
}

/** @type {(cloud: Aws, service: string, call: Call) => Access[]} */
function accessesOf(cloud, service, { action, params }) {
  const on = (/** @type {string} */ resource) => ({ action: `${service}:${action}`, resource })
  switch (action) {
    case 'CompleteLifecycleAction':
    case 'RecordLifecycleActionHeartbeat':
      return [on(`${GROUP_ARN_PREFIX}/${params.AutoScalingGroupName}`)]
    case 'DeregisterTargets':
      return [on(params.TargetGroupArn)]
    case 'RegisterTargets':
      return [on(params.TargetGroupArn), ...READS_TO_REGISTER.map((read) => ({ action: `ec2:${read}`, resource: '*' }))]
    case 'DescribeEnvironmentResources':
      return [on(`arn:aws:elasticbeanstalk:${REGION}:${ACCOUNT}:environment/shop/${params.EnvironmentName}`)]
    case 'PutObject':
    case 'GetObject':
      return objectAccesses(cloud, action, params)
    default:
      return [on('*')]
  }
}

/** @type {(cloud: Aws, action: string, params: Call['params']) => Access[]} */
function objectAccesses(cloud, action, { Bucket, Key, IfMatch }) {
  const resource = `arn:aws:s3:::${Bucket}/${Key}`
  const context = { 'kms:ViaService': `s3.${REGION}.amazonaws.com`, 'kms:EncryptionContext:aws:s3:arn': resource }
  const [isRead, exists] = [action === 'GetObject', cloud.claims.has(Key)]
  /** @type {Access[]} */
  const accesses = [{ action: `s3:${action}`, resource }]
  if (IfMatch) accesses.push({ action: 's3:GetObject', resource })
  // Only a caller that may list the bucket learns that a key is missing.
  if (!exists && (isRead || IfMatch)) accesses.push({ action: 's3:ListBucket', resource: `arn:aws:s3:::${Bucket}` })
  else if (cloud.sseKms) {
    accesses.push({ action: isRead ? 'kms:Decrypt' : 'kms:GenerateDataKey', resource: KMS_KEY, context })
  }
  return accesses
}

/**
 * @param {string} service the one that was called, whichever one's permission is missing
 * @param {string | undefined} caller
 * @param {Access} access
 */
function denial(service, caller, { action, resource }) {
  const user = `arn:aws:sts::${ACCOUNT}:assumed-role/web-role/${caller}`
  const what = resource === '*' ? action : `${action} on resource: ${resource}`
  return new ApiError(
    403,
    service === 'elasticbeanstalk' ? 'InsufficientPrivilegesException' : 'AccessDenied',
    `User: ${user} is not authorized to perform: ${what} because no identity-based policy allows the ${action} action`,
  )
}

module.exports = { KMS_KEY, authorize, denial }
