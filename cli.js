#!/usr/bin/env node
'use strict'

const COULD_NOT_TELL = 2

process.exitCode = require('./addon.js')(COULD_NOT_TELL).runCli(process.argv.slice(2))
