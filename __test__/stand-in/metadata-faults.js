'use strict'

/** @typedef {'unavailable' | 'hang' | 'html'} MetadataFault */

/**
 * What a broken metadata service answers to everything. `html` is a proxy's page, sent as a success.
 * @type {Record<MetadataFault, import('./serve.js').Reply>}
 */
const METADATA_FAULTS = {
  unavailable: { status: 503, body: 'Service Unavailable' },
  hang: 'hang',
  html: {
    status: 200,
    headers: { 'content-type': 'text/html' },
    body: '<!DOCTYPE html>\n<html><body><h1>Sign in to use this network</h1></body></html>\n',
  },
}

module.exports = { METADATA_FAULTS }
