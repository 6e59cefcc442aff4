'use strict'

// The instance tags of ECS, API version 2014-05-26.

const { resourceName } = require('./account.js')
const { invalid, list, pageByToken, passes, requireRegion, required } = require('./parameters.js')
const { Refusal } = require('./refusal.js')

const MAX_TAGS = 20
// The real page size is not published. A small one makes clients follow the token.
const TAGS_PER_PAGE = 20

/** @param {import('./parameters.js').Params} params */
const resourceIds = (params) => list(params, 'ResourceId', 50)

/** @param {import('./parameters.js').Params} params */
function requireInstanceType(params) {
  requireRegion(params)
  if (required(params, 'ResourceType') !== 'instance') throw invalid('ResourceType')
}

/** @param {string} text */
const isTagText = (text) => text.length <= 128 && !/^acs:|https?:\/\//.test(text)

/** @type {import('./rpc.js').Service['actions']} */
const actions = {
  TagResources({ instances }, params) {
    requireInstanceType(params)
    required(params, 'ResourceId.1')
    const key = required(params, 'Tag.1.Key')
    const value = params['Tag.1.Value'] ?? ''
    if (!isTagText(key) || key.startsWith('aliyun') || !isTagText(value)) throw invalid('Tag.1')
    for (const id of resourceIds(params)) {
      const tags = id.startsWith('i-') ? instances.get(id)?.tags : undefined
      if (!tags) throw new Refusal(404, 'InvalidResourceId.NotFound', `There is no instance ${id}.`)
      if (!tags.has(key) && tags.size >= MAX_TAGS) {
        throw new Refusal(400, 'OperationDenied.QuotaExceed', `${id} has no room for another tag.`)
      }
      tags.set(key, value)
    }
    return {}
  },

  ListTagResources({ instances }, params) {
    requireInstanceType(params)
    const found = [...instances.values()]
      .filter(({ id }) => passes(resourceIds(params), id))
      .flatMap(({ id, tags }) =>
        [...tags].map(([TagKey, TagValue]) => ({ ResourceId: id, ResourceType: 'instance', TagKey, TagValue })),
      )
      .filter(({ TagKey }) => passes(params['Tag.1.Key'], TagKey))
    const { page, NextToken } = pageByToken(params, found, TAGS_PER_PAGE)
    return { TagResources: { TagResource: page }, NextToken }
  },
}

/** @type {import('./rpc.js').Service} */
const ecs = {
  name: 'ecs',
  version: '2014-05-26',
  actions,
  resources(params) {
    const ids = resourceIds(params)
    return (ids.length > 0 ? ids : ['*']).map((id) => resourceName('ecs', `instance/${id}`))
  },
}

module.exports = { ecs }
