'use strict'

// pm2 start examples/tasks.config.js
// `pm2-lifecycle tasks` shows the next runs and the past ones.

module.exports = {
  apps: [
    {
      name: 'web',
      script: 'server.js',
      cwd: `${__dirname}/app`,
      exec_mode: 'cluster',
      instances: 2,
      merge_logs: true,
      kill_timeout: 30_000,
      env: {
        PORT: process.env.PORT ?? 3000,
        pm2_autoscale: { min_workers: 2, max_workers: 4 },
        pm2_lifecycle: {
          tasks: [
            // Once per fleet, at midnight in London.
            {
              name: 'digest',
              cron: '0 0 * * *',
              timezone: 'Europe/London',
              command: 'node jobs/digest.js',
              timeout_seconds: 3600,
            },
            // Once per fleet, every ten seconds: a sixth field, in front, counts seconds.
            { name: 'heartbeat', cron: '*/10 * * * * *', command: 'echo "alive at $PM2_LIFECYCLE_SLOT"' },
            // Once on each host, however many workers it has.
            { name: 'disk-report', cron: '0 * * * *', command: 'df -h .', run_on: 'every_instance' },
          ],
        },
      },
    },
  ],
}
