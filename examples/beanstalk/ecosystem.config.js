'use strict'

const port = process.env.PORT ?? 8080

module.exports = {
  apps: [
    {
      name: 'web',
      script: 'server.js',
      exec_mode: 'cluster',
      node_args: ['-r', require.resolve('pm2-lifecycle-rs/graceful')],
      kill_timeout: 30_000,
      env: {
        PORT: port,
        pm2_lifecycle: {
          ready_url: `http://127.0.0.1:${port}/`,
          // Runs on one instance of the environment, whichever instances there are at midnight.
          tasks: [{ name: 'digest', cron: '0 0 * * *', timezone: 'UTC', command: 'echo "digest $PM2_LIFECYCLE_SLOT"' }],
        },
      },
    },
  ],
}
