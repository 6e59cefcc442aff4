'use strict'

// pm2 start examples/node-schedule.config.js
// Each minute `pm2 logs scheduler` shows one worker sending the digest and the other passing.
// Needs node-schedule and pm2-lifecycle-rs among the app's dependencies.

module.exports = {
  apps: [
    {
      name: 'scheduler',
      script: 'scheduler.js',
      cwd: `${__dirname}/app`,
      exec_mode: 'cluster',
      instances: 2,
      merge_logs: true,
      env: { pm2_autoscale: { is_enabled: false } },
    },
  ],
}
