'use strict'

const assert = require('node:assert/strict')
const fs = require('node:fs')
const path = require('node:path')
const { get } = require('../rig')

/** What gives a secret away, however it is encoded or cut at its punctuation. */
const MARK = 'hunter2'
const PASSWORD = `${MARK}@a/${MARK}:b`

function filesIn(directory) {
  return fs.readdirSync(directory, { withFileTypes: true }).flatMap((entry) => {
    const file = path.join(directory, entry.name)
    return entry.isDirectory() ? filesIn(file) : entry.isFile() ? [file] : []
  })
}

function readIfThere(file) {
  try {
    return fs.readFileSync(file, 'latin1')
  } catch (error) {
    if (error.code !== 'ENOENT') throw error
    return ''
  }
}

/**
 * Fails if `MARK` is in any output or file of the module, or in one of the texts in `elsewhere`.
 * PM2's own files are left out: it stores what the user gave it.
 */
async function assertNothingDisclosed(host, { metricsPort, commands = [], elsewhere = {} }) {
  const texts = { ...elsewhere, metrics: (await get(`http://127.0.0.1:${metricsPort}/metrics`)).body }
  const inBothForms = ['status', 'history', 'doctor', ...commands].flatMap((line) => [line, `${line} --json`])
  for (const line of [...inBothForms, 'iam-policy --cloud aws']) {
    const { stdout, stderr } = await host.cli(line.split(' '))
    texts[line] = stdout + stderr
  }
  texts.log = host.log()
  for (const file of filesIn(host.stateDir)) texts[file] = readIfThere(file)

  for (const [place, text] of Object.entries(texts)) {
    assert.equal(
      text.split('\n').find((line) => line.includes(MARK)),
      undefined,
      `a secret is in ${place}`,
    )
  }
}

module.exports = { MARK, PASSWORD, assertNothingDisclosed }
