'use strict'

// Every worker of every host fires this schedule. runOnLeader lets one of them do the work.

const schedule = require('node-schedule')
const { runOnLeader } = require('pm2-lifecycle-rs/leader')

async function sendDigest() {
  return 'digest sent'
}

schedule.scheduleJob('* * * * *', async () => {
  try {
    const run = await runOnLeader('digest', sendDigest)
    console.log(run.ran ? `${run.slot}: ${run.value}` : `${run.slot}: not run here: ${run.reason}`)
  } catch (error) {
    // The job threw, or the module could not be reached.
    console.error('digest failed:', error)
  }
})
