'use strict'

// Reads an RPC call's query as the services do: names are case-sensitive, and unknown ones are ignored.

const { REGION } = require('./account.js')
const { Refusal } = require('./refusal.js')

/** @typedef {Record<string, string>} Params */

/** @param {string} name */
const invalid = (name) => new Refusal(400, 'InvalidParameter', `The value of ${name} is not valid.`)

/** @type {(params: Params, name: string) => string} */
function required(params, name) {
  if (!params[name]) throw new Refusal(400, 'MissingParameter', `${name} is required.`)
  return params[name]
}

/** @param {Params} params */
function requireRegion(params) {
  if (required(params, 'RegionId') !== REGION) throw invalid('RegionId')
}

/** @type {(params: Params, name: string, range: { min?: number, max: number, fallback: number }) => number} */
function integer(params, name, { min = 1, max, fallback }) {
  const value = Number(params[name] ?? fallback)
  if (!Number.isInteger(value) || value < min || value > max) throw invalid(name)
  return value
}

/**
 * The values of `Name.1`, `Name.2` and so on.
 * @type {(params: Params, name: string, max?: number) => string[]}
 */
function list(params, name, max = 20) {
  const values = []
  while (`${name}.${values.length + 1}` in params) values.push(params[`${name}.${values.length + 1}`])
  if (values.length > max) throw invalid(name)
  return values
}

/**
 * Whether a value passes an optional filter.
 * @type {(filter: string | string[] | undefined, value: string) => boolean}
 */
const passes = (filter, value) => !filter?.length || [filter].flat().includes(value)

/** @type {(params: Params, field: string, items: object[], size: { max: number, fallback: number }) => object} */
function pageByNumber(params, field, items, size) {
  const PageSize = integer(params, 'PageSize', size)
  const PageNumber = integer(params, 'PageNumber', { max: Infinity, fallback: 1 })
  const page = items.slice((PageNumber - 1) * PageSize, PageNumber * PageSize)
  return { [field]: page, PageNumber, PageSize, TotalCount: items.length }
}

/**
 * The last page has an empty token. The others have characters that need encoding when they are sent back.
 * @type {(params: Params, items: object[], size: number) => { page: object[], NextToken: string }}
 */
function pageByToken({ NextToken }, items, size) {
  const start = NextToken ? Number(/^from\/(\d+)\+==$/.exec(NextToken)?.[1]) : 0
  if (Number.isNaN(start)) throw invalid('NextToken')
  const end = start + size
  return { page: items.slice(start, end), NextToken: end < items.length ? `from/${end}+==` : '' }
}

module.exports = { integer, invalid, list, pageByNumber, pageByToken, passes, requireRegion, required }
