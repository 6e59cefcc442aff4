'use strict'

const { setTimeout: sleep } = require('node:timers/promises')
const { Worker } = require('bullmq')

async function sendMail(job) {
  await sleep(500) // Waiting on a mail server uses no CPU, so only the backlog shows the load.
  console.log(`sent to ${job.data.to}`)
}

const worker = new Worker('mail', sendMail, { connection: { url: process.env.REDIS_URL }, concurrency: 5 })
worker.on('error', (error) => console.error(error.message))

// PM2's stop signal. `close` takes no new job, and waits for those that are running.
process.once('SIGINT', async () => {
  await worker.close()
  process.exit(0)
})
