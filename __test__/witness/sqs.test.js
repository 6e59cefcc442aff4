'use strict'

// Scaling on an SQS queue in moto. PYTHON names an interpreter with moto-requirements.txt.

const assert = require('node:assert/strict')
const path = require('node:path')
const { test } = require('node:test')
const { freePort, get, run, waitFor } = require('../rig')
const { spawn } = require('../rig/processes.js')
const { waitForProblem } = require('../support/fleet.js')
const { assertFollowsBurst, consumerApp, idleApp, startSignalHost } = require('../support/signals.js')
const { callSqs } = require('../support/sqs.js')

const PYTHON = process.env.PYTHON ?? 'python3'
// Only a name: `api_url` sends the calls to moto.
const QUEUE = 'https://sqs.eu-west-1.amazonaws.com/123456789012/mail'
const AUTOSCALE = { signals: [{ sqs: QUEUE, per_worker: 10, poll_seconds: 1 }] }

const keysEnv = ({ AccessKeyId = 'setup', SecretAccessKey = 'setup', Token } = {}) => ({
  AWS_ACCESS_KEY_ID: AccessKeyId,
  AWS_SECRET_ACCESS_KEY: SecretAccessKey,
  AWS_SESSION_TOKEN: Token,
})
const PYTHON_ENV = { PATH: process.env.PATH, AWS_EC2_METADATA_DISABLED: 'true', ...keysEnv() }

async function startQueue(t) {
  const port = await freePort()
  const { child, output } = spawn(PYTHON, ['-m', 'moto.server', '-H', '127.0.0.1', '-p', port], { env: PYTHON_ENV })
  t.after(() => child.kill())
  const url = `http://127.0.0.1:${port}`
  await waitFor('moto to listen', () => get(`${url}/moto-api/`), { explain: () => output.stderr })
  const { QueueUrl } = await callSqs(url, 'CreateQueue', { QueueName: 'mail', Attributes: { VisibilityTimeout: '600' } })

  async function send(jobs, options) {
    const entries = jobs.map((job) => ({ Id: `job-${job.id}`, MessageBody: JSON.stringify(job), ...options }))
    while (entries.length > 0) await callSqs(url, 'SendMessageBatch', { QueueUrl, Entries: entries.splice(0, 10) })
  }
  return { url, queue: QueueUrl, send }
}

test('a burst of messages takes fork-mode consumers to their ceiling and back, and each runs once', async (t) => {
  const { url, queue, send } = await startQueue(t)
  await send([{ id: 1000 }], { DelaySeconds: 900 })
  const apps = [consumerApp({ name: 'mail', library: 'sqs', url, queue }, AUTOSCALE)]
  const host = await startSignalHost(t, { settings: { api_url: url }, env: keysEnv(), apps })

  await assertFollowsBurst(t, host, { kind: 'sqs', send })
})

test('a role with only what iam-policy prints can read the queue, and a wrong secret cannot', async (t) => {
  const { url, send } = await startQueue(t)
  await send([{ id: 0 }, { id: 1 }])
  const startReader = (keys) =>
    startSignalHost(t, { settings: { api_url: url }, env: keysEnv(keys), apps: [idleApp('mail', AUTOSCALE)] })
  const first = await startReader()
  await first.waitForReading('mail', 2)
  const { Statement } = JSON.parse((await first.cli(['iam-policy', '--cloud', 'aws'])).stdout)
  await first.close()

  // This also turns on moto's checks of signatures and permissions.
  const create = [path.join(__dirname, 'moto_account.py'), url, 'create', ...Statement.flatMap(({ Action }) => Action)]
  const { role } = JSON.parse((await run(PYTHON, create, { env: PYTHON_ENV })).stdout)

  await (await startReader(role)).waitForReading('mail', 2)
  const stranger = await startReader({ ...role, SecretAccessKey: 'wrong' })
  await waitForProblem(stranger, /mail/)
  assert.equal((await stranger.appStatus('mail')).signals[0].reading, null)
})
