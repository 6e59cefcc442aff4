'use strict'

const ACCOUNT = '123456789012'
const REGION = 'us-east-1'

/** @type {Record<string, string>} */
const STAGES = { Pending: 'launching', InService: 'in_service', Terminating: 'leaving', Terminated: 'gone' }

/** @param {number} secondsFromNow */
const isoTime = (secondsFromNow) => new Date(Date.now() + secondsFromNow * 1000).toISOString().replace(/\.\d+/, '')

/** One EC2 instance: its place in a group, and what its metadata service says. */
class Instance {
  /** @type {InstanceType<typeof import('./group.js').Group> | undefined} */
  group
  /** The state that the API shows. */
  state = ''
  /** @type {string | undefined} the destination that metadata shows */
  targetState
  healthy = true
  /** @type {Map<string, InstanceType<typeof import('../wait.js').Wait>>} open lifecycle actions, by hook name */
  actions = new Map()
  /** What follows the last open action. */
  proceed = (/** @type {string} */ _result) => {}

  metadataUrl = ''
  /**
   * `v1` refuses token requests. Behind a hop limit they get no answer, and only `v2_hop_limit` needs a token.
   * @type {'v2' | 'v1' | 'hop_limit' | 'v2_hop_limit'}
   */
  metadataVersion = 'v2'
  /** @type {import('../metadata-faults.js').MetadataFault | null} */
  metadataFault = null
  /** @type {Map<string, string | (() => string)>} items beyond the fixed ones, by path under `meta-data/` */
  metadata = new Map()
  /** @type {Array<{ method: string, path: string, status?: number, at: number }>} */
  metadataRequests = []
  /** @type {Set<string>} */
  tokens = new Set()

  /**
   * @param {string} id
   * @param {string} apiUrl
   */
  constructor(id, apiUrl) {
    this.id = id
    this.apiUrl = apiUrl
    this.credentials = {
      AccessKeyId: `STANDIN${id.slice(2).toUpperCase()}`,
      SecretAccessKey: `stand-in-secret-of-${id}`,
      Token: `stand-in-session-of-${id}`,
    }
  }

  get settings() {
    return { cloud: 'aws', metadata_url: this.metadataUrl, api_url: this.apiUrl }
  }

  get env() {
    return { AWS_EC2_METADATA_SERVICE_ENDPOINT: this.metadataUrl, AWS_ENDPOINT_URL: this.apiUrl }
  }

  /** The state in words that both clouds share. */
  get stage() {
    return this.state === 'Terminating:Proceed' ? 'gone' : (STAGES[this.state.split(':')[0]] ?? 'other')
  }

  /**
   * @param {string} path under `meta-data/`
   * @param {string | (() => string)} text a function is asked at each read
   */
  setMetadata(path, text) {
    this.metadata.set(path, text)
  }

  /** @param {{ inSeconds?: number, action?: 'terminate' | 'stop' | 'hibernate' }} [notice] */
  postSpotNotice({ inSeconds = 120, action = 'terminate' } = {}) {
    const time = isoTime(inSeconds)
    this.setMetadata('spot/instance-action', JSON.stringify({ action, time }))
    if (action === 'terminate') this.setMetadata('spot/termination-time', time)
    return time
  }

  /** @param {{ moving?: boolean }} [advice] `moving` gives the time of each read, as AWS's own metadata mock does */
  postRebalance({ moving = false } = {}) {
    const advice = () => JSON.stringify({ noticeTime: isoTime(0) }, null, '\t')
    this.setMetadata('events/recommendations/rebalance', moving ? advice : advice())
  }

  /** @param {Record<string, string>[]} [events] each overrides the fields of an active reboot */
  postMaintenance(events = [{}]) {
    const reboot = {
      Code: 'system-reboot',
      Description: 'scheduled reboot',
      EventId: 'instance-event-0d59937288b749b32',
      State: 'active',
      NotBefore: '1 Jan 2040 09:00:43 GMT',
    }
    this.setMetadata('events/maintenance/scheduled', JSON.stringify(events.map((event) => ({ ...reboot, ...event }))))
  }

  clearNotices() {
    for (const path of this.metadata.keys()) {
      if (/^(spot|events)\//.test(path)) this.metadata.delete(path)
    }
  }

  /** @param {Instance['metadataFault']} fault null mends it */
  failMetadata(fault) {
    this.metadataFault = fault
  }

  revokeTokens() {
    this.tokens.clear()
  }
}

module.exports = { ACCOUNT, Instance, REGION, isoTime }
