'use strict'

const { serve } = require('../stand-in/serve.js')

/** Chat services put the credential in the address, so no output may show this. */
const WEBHOOK_TOKEN = 'T0KEN-in-the-webhook-address'

/** A loopback webhook receiver. It keeps every post, and answers with `reply`, which a test may change. */
async function startReceiver(scope, reply = { status: 200 }) {
  const receiver = {
    url: '',
    reply,
    posts: [],
    events: (event) => receiver.posts.filter((post) => post.event === event),
  }
  const origin = await serve(scope, ({ method, url, headers, body }) => {
    const isWellFormed = method === 'POST' && url.pathname.endsWith(WEBHOOK_TOKEN)
    if (!isWellFormed || !headers['content-type']?.startsWith('application/json')) return { status: 400 }
    receiver.posts.push(JSON.parse(body))
    return receiver.reply
  })
  receiver.url = `${origin}/services/${WEBHOOK_TOKEN}`
  return receiver
}

module.exports = { WEBHOOK_TOKEN, startReceiver }
