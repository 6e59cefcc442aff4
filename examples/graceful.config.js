'use strict'

// pm2 start examples/graceful.config.js
// Load http://127.0.0.1:3000/slow, then run `pm2 reload web`: no request fails.

const port = process.env.PORT ?? 3000

module.exports = {
  apps: [
    {
      name: 'web',
      script: 'server.js',
      cwd: `${__dirname}/app`,
      exec_mode: 'cluster',
      instances: 2,
      merge_logs: true,
      // The path must be absolute: cluster workers resolve a bare name from the PM2 daemon's directory.
      node_args: ['-r', require.resolve('pm2-lifecycle-rs/graceful')],
      // Longer than the slowest request. PM2's default is 1.6 s.
      kill_timeout: 30_000,
      env: {
        PORT: port,
        pm2_autoscale: { min_workers: 2, max_workers: 4 },
        // A launch hook is held until this answers.
        pm2_lifecycle: { ready_url: `http://127.0.0.1:${port}/health` },
      },
    },
  ],
}
