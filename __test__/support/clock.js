'use strict'

// A host whose wall clock a test can step, through libfaketime. Its monotonic clock is left alone, as in a real step.

const { execFileSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const { NEEDS_ROOT } = require('../rig')
const { replaceFile } = require('./scaling.js')

const LIBRARY = fs
  .readdirSync('/usr/lib')
  .map((directory) => path.join('/usr/lib', directory, 'faketime/libfaketimeMT.so.1'))
  .find((file) => fs.existsSync(file))

const NEEDS_FAKETIME = { skip: LIBRARY ? NEEDS_ROOT.skip : "needs Debian's faketime" }

// The library leaves two files there for each process that is killed. This mount is the test file's own, and ends with it.
if (!NEEDS_FAKETIME.skip) execFileSync('mount', ['-t', 'tmpfs', 'tmpfs', '/dev/shm'])

/** `env` is for the host. `set` puts its clock that many seconds ahead of the real one. */
function fakeClock(t, offsetSeconds = 0) {
  const directory = fs.mkdtempSync('/tmp/plr-clock-')
  t.after(() => fs.rmSync(directory, { recursive: true }))
  const file = path.join(directory, 'offset')
  const set = (seconds) => replaceFile(file, `${seconds < 0 ? '' : '+'}${Math.round(seconds)}\n`)
  set(offsetSeconds)
  const env = {
    LD_PRELOAD: LIBRARY,
    FAKETIME_TIMESTAMP_FILE: file,
    FAKETIME_NO_CACHE: '1',
    FAKETIME_DONT_FAKE_MONOTONIC: '1',
    FAKETIME_FORCE_MONOTONIC_FIX: '0',
    NO_FAKE_STAT: '1',
  }
  return { env, set }
}

module.exports = { NEEDS_FAKETIME, fakeClock }
