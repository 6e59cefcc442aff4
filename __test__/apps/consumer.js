'use strict'

// A queue consumer that takes one job at a time, and finishes it before it exits. `library` is bullmq, bull or sqs.
// A job lasts `ms`, and then until the file `gate` exists, if it names one.

const fs = require('node:fs')
const { setTimeout: sleep } = require('node:timers/promises')
const { behaviour, record } = require('./fixture.js')

const { library = 'bullmq', queue, url } = behaviour

async function work({ id, ms = 0, gate }) {
  record(`took ${id}`)
  await sleep(ms)
  while (gate && !fs.existsSync(gate)) await sleep(100)
  record(`did ${id}`)
}

/** Each starts consuming, and returns how to stop. */
const LIBRARIES = {
  bullmq() {
    const { Worker } = require('bullmq')
    const worker = new Worker(queue, (job) => work(job.data), { connection: { url } })
    return () => worker.close()
  },

  bull() {
    const Bull = require('bull')
    const jobs = new Bull(queue, url)
    jobs.process((job) => work(job.data))
    return () => jobs.close()
  },

  sqs() {
    const { callSqs } = require('../support/sqs.js')
    let isStopping = false
    async function consume() {
      while (!isStopping) {
        const { Messages: [message] = [] } = await callSqs(url, 'ReceiveMessage', { QueueUrl: queue })
        await (message ? work(JSON.parse(message.Body)) : sleep(300))
        if (message) await callSqs(url, 'DeleteMessage', { QueueUrl: queue, ReceiptHandle: message.ReceiptHandle })
      }
    }
    const ended = consume()
    return () => {
      isStopping = true
      return ended
    }
  },
}

const stop = LIBRARIES[library]()
process.once('SIGINT', async () => {
  record('signal')
  await stop()
  record('exit')
  process.exit(0)
})
record('start')
