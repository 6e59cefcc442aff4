'use strict'

// The XML and the list parameters of AWS's Query protocol.

/** A refusal, as the service would word it. */
class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} code
   * @param {string} message
   */
  constructor(status, code, message) {
    super(message)
    this.status = status
    this.code = code
  }
}

/**
 * Objects become elements, arrays become `member` lists, and `undefined` is left out.
 * @param {unknown} value
 * @returns {string}
 */
function toXml(value) {
  if (Array.isArray(value)) return value.map((member) => toXml({ member })).join('')
  if (typeof value !== 'object' || value === null) {
    return String(value).replace(/[<>&]/g, (character) => `&#${character.charCodeAt(0)};`)
  }
  return Object.entries(value)
    .map(([name, child]) => (child === undefined ? '' : `<${name}>${toXml(child)}</${name}>`))
    .join('')
}

/**
 * @param {number} status
 * @param {object} document
 */
function xmlReply(status, document) {
  return { status, headers: { 'content-type': 'text/xml' }, body: toXml(document) }
}

/**
 * The values of `Name.member.1`, `Name.member.2` and so on.
 * @param {Record<string, string>} params
 * @param {string} name
 * @param {string} [field] of each member, when members are structures
 */
function listParam(params, name, field) {
  const values = []
  for (;;) {
    /** @type {string | undefined} */
    const value = params[`${name}.member.${values.length + 1}${field ? `.${field}` : ''}`]
    if (value === undefined) return values
    values.push(value)
  }
}

module.exports = { ApiError, listParam, xmlReply }
