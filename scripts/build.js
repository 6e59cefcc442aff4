'use strict'

// Builds this host's release binary into the checkout. Arguments go to `napi build`.
// It is also the `prepare` script, which npm runs for `npm pack` and for an install from git.

const os = require('node:os')
const path = require('node:path')
const { installDevDependencies } = require('./lib/dev-dependencies.js')
const { ROOT, fail, run, succeeds } = require('./lib/run.js')

if (!succeeds(process.env.CARGO ?? 'cargo', ['--version'])) {
  fail('Building pm2-lifecycle-rs needs Rust, and `cargo` is not on PATH. See https://rustup.rs')
}
installDevDependencies()

// npm builds a git dependency in a clone that it then deletes. A target directory outside the clone
// serves both of npm's `prepare` runs, and the next upgrade too.
if (path.basename(ROOT).startsWith('git-clone')) {
  const cache = process.env.XDG_CACHE_HOME || path.join(os.homedir(), '.cache')
  process.env.CARGO_TARGET_DIR ||= path.join(cache, 'pm2-lifecycle-rs', 'target')
}

const options = ['--platform', '--release', '--js', 'binding.js', '--dts', 'binding.d.ts', ...process.argv.slice(2)]
// Standard output stays clear for `npm pack`, which prints the tarball's name there.
run(path.join(ROOT, 'node_modules/.bin/napi'), ['build', ...options, '--', '--locked'], { stdio: ['ignore', 2, 2] })
