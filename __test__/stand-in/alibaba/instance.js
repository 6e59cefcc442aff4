'use strict'

const { randomUUID } = require('node:crypto')
const { METADATA_FAULTS } = require('../metadata-faults.js')
const { ACCOUNT_ID, REGION, timeText } = require('./account.js')

const ROLE_PATH = 'meta-data/ram/security-credentials/'

/** @type {Record<string, string>} */
const STAGES = {
  Pending: 'launching',
  'Pending:Wait': 'launching',
  InService: 'in_service',
  Protected: 'in_service',
  Removing: 'leaving',
  'Removing:Wait': 'leaving',
}

/**
 * @typedef {object} InstanceOptions
 * @property {'required' | 'optional' | 'unsupported'} [tokens] the metadata service's token mode
 * @property {string | null} [role] the RAM role, or none
 * @property {number} [keyLifetimeSeconds] of the role's keys
 */

/** One ECS instance and its metadata service. */
class Instance {
  /** @type {string | undefined} its lifecycle state, while it is in the group; a test may set any word */
  state
  /** @type {string | undefined} the activity that added it, which is never the one that removes it */
  addedBy
  healthy = true
  createdAt = Date.now()
  /** @type {Map<string, string>} */
  tags = new Map()
  /** Whether the role gets a new key once its last one is half spent. */
  renewsKeys = true
  /** @type {Record<string, string>} the module settings that point a host at this instance */
  settings = {}
  /** @type {NodeJS.ProcessEnv} */
  env = {}
  /** @type {Array<{ path: string, status?: number, at: number }>} */
  metadataReads = []

  #account
  #options
  /** @type {import('./account.js').Key | undefined} */
  #key
  /** @type {Map<string, number>} when each metadata token expires */
  #tokens = new Map()
  /** @type {string | undefined} */
  #terminationTime
  /** @type {import('../metadata-faults.js').MetadataFault | null} */
  #fault = null

  /**
   * @param {string} id
   * @param {InstanceType<typeof import('./account.js').Account>} account
   * @param {InstanceOptions} options
   */
  constructor(id, account, { tokens = 'required', role = 'pm2-host', keyLifetimeSeconds = 21_600 }) {
    this.id = id
    this.#account = account
    this.#options = { tokens, role, keyLifetimeSeconds }
  }

  get stage() {
    return this.state ? (STAGES[this.state] ?? 'other') : 'gone'
  }

  /** @returns {string} the time, as served */
  postSpotNotice({ inSeconds = 300 } = {}) {
    this.#terminationTime = timeText(Date.now() + inSeconds * 1000)
    return this.#terminationTime
  }

  clearNotices() {
    this.#terminationTime = undefined
  }

  /** @param {import('../metadata-faults.js').MetadataFault | null} fault */
  failMetadata(fault) {
    this.#fault = fault
  }

  revokeTokens() {
    this.#tokens.clear()
  }

  /** Ends the role's key ahead of the time that its holder was told. */
  expireKey() {
    if (this.#key) this.#key.expiresAt = Date.now() - 1000
  }

  /**
   * @param {import('../serve.js').Request} request
   * @returns {import('../serve.js').Reply}
   */
  answerMetadata(request) {
    const path = request.url.pathname.replace(/^\/latest\//, '')
    const answer = () => (path === 'api/token' ? this.#issueToken(request) : this.#read(path, request))
    const reply = this.#fault ? METADATA_FAULTS[this.#fault] : answer()
    this.metadataReads.push({ path, status: typeof reply === 'string' ? undefined : reply.status, at: Date.now() })
    return reply
  }

  /** @param {import('../serve.js').Request} request */
  #issueToken({ method, headers }) {
    if (this.#options.tokens === 'unsupported') return { status: 404 }
    if (method !== 'PUT') return { status: 405 }
    if (headers['x-forwarded-for']) return { status: 403 }
    const seconds = Number(headers['x-aliyun-ecs-metadata-token-ttl-seconds'])
    if (!(seconds >= 1 && seconds <= 21_600)) return { status: 400 }
    const token = randomUUID()
    this.#tokens.set(token, Date.now() + seconds * 1000)
    return { status: 200, body: token }
  }

  /**
   * @param {string} path
   * @param {import('../serve.js').Request} request
   */
  #read(path, { headers }) {
    const token = headers['x-aliyun-ecs-metadata-token']
    if (token === undefined && this.#options.tokens === 'required') return { status: 403 }
    if (token !== undefined && (this.#tokens.get(String(token)) ?? 0) < Date.now()) return { status: 401 }
    const body = this.#item(path)
    return body ? { status: 200, body } : { status: 404, body: '<html><body><h1>404 - Not Found</h1></body></html>' }
  }

  /** @param {string} path */
  #item(path) {
    const { role } = this.#options
    if (role && path === ROLE_PATH + role) return JSON.stringify(this.#roleCredentials())
    const identity = {
      'instance-id': this.id,
      'region-id': REGION,
      'zone-id': `${REGION}-h`,
      'owner-account-id': ACCOUNT_ID,
    }
    return {
      ...Object.fromEntries(Object.entries(identity).map(([name, value]) => [`meta-data/${name}`, value])),
      // ECI documents only the items under meta-data.
      'dynamic/instance-identity/document': this.id.startsWith('eci-') ? undefined : JSON.stringify(identity),
      'meta-data/instance/spot/termination-time': this.#terminationTime,
      [ROLE_PATH]: role,
    }[path]
  }

  #roleCredentials() {
    const lifetimeSeconds = this.#options.keyLifetimeSeconds
    const lifetimeMs = lifetimeSeconds * 1000
    if (!this.#key || (this.renewsKeys && this.#key.expiresAt - Date.now() < lifetimeMs / 2)) {
      this.#key = this.#account.issueKey({ ownerId: this.id, lifetimeSeconds })
    }
    const { id, secret, token, expiresAt } = this.#key
    return {
      Code: 'Success',
      AccessKeyId: id,
      AccessKeySecret: secret,
      SecurityToken: token,
      Expiration: timeText(expiresAt),
      LastUpdated: timeText(expiresAt - lifetimeMs),
    }
  }
}

module.exports = { Instance }
