'use strict'

// node send.js [COUNT] queues a burst of mail.

const { Queue } = require('bullmq')

const count = Number(process.argv[2] ?? 500)
const queue = new Queue('mail', {
  connection: { url: process.env.REDIS_URL ?? 'redis://127.0.0.1:6379' },
  defaultJobOptions: { removeOnComplete: true },
})
const jobs = Array.from({ length: count }, (_, n) => ({ name: 'welcome', data: { to: `user${n}@example.com` } }))

queue.addBulk(jobs).finally(() => queue.close())
