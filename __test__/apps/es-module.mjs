// An ES module app that opts in by import, with no `node_args`.

import 'pm2-lifecycle-rs/graceful'
import { createServer } from 'node:http'
import fixture from './fixture.js'

createServer((request, response) => setTimeout(() => response.end(), 300)).listen(
  fixture.behaviour.port,
  '127.0.0.1',
  () => fixture.record('listening'),
)
