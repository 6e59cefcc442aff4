'use strict'

// A preload that gives Node the version number of one with no working abstract sockets.

Object.defineProperty(process.versions, 'node', { value: '20.5.1' })
