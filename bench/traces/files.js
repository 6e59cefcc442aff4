'use strict'

const fs = require('node:fs')
const os = require('node:os')
const path = require('node:path')
const { generateTraces } = require('./generated.js')

/** @typedef {{ name: string, file: string, rates: number[] }} Trace */

/**
 * Writes traces into a directory that lasts as long as the scope.
 * @param {import('../../__test__/rig/scope.js').Scope} scope
 * @param {Record<string, number[]>} ratesByName
 * @returns {Trace[]}
 */
function writeTraces(scope, ratesByName) {
  const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'traces-'))
  scope.after(() => fs.rmSync(folder, { recursive: true }))
  return Object.entries(ratesByName).map(([name, rates]) => {
    const file = path.join(folder, `${name}.csv`)
    fs.writeFileSync(file, `requests\n${rates.join('\n')}\n`)
    return { name, file, rates }
  })
}

/**
 * @param {string} file
 * @returns {Trace}
 */
function readTrace(file) {
  const rates = fs.readFileSync(file, 'utf8').trim().split('\n').slice(1).map(Number)
  const bad = rates.findIndex((rate) => !(rate >= 0))
  if (bad >= 0) throw new Error(`${file}, line ${bad + 2}: the benchmark takes a header, then one rate a line`)
  return { name: path.basename(file, '.csv'), file, rates }
}

/**
 * The folder's traces, or generated ones.
 * @param {import('../index.js').Options} options
 */
function loadTraces({ scope, folder }) {
  if (!folder) return writeTraces(scope, generateTraces())
  const names = fs.readdirSync(folder).filter((name) => name.endsWith('.csv'))
  if (names.length === 0) throw new Error(`${folder} holds no .csv file`)
  return names.map((name) => readTrace(path.join(folder, name)))
}

module.exports = { loadTraces, writeTraces }
