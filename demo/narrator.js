'use strict'

/** Prints the demo's own remarks and a host's module log as one timeline. */
class Narrator {
  #startedAt = Date.now()
  #linesShown = 0
  #readLog = () => ''

  /**
   * @param {import('../__test__/rig/scope.js').Scope} scope
   * @param {() => string} readLog
   */
  follow(scope, readLog) {
    this.#readLog = readLog
    const timer = setInterval(() => this.#catchUp(), 100)
    scope.after(() => clearInterval(timer))
  }

  /** @param {string} title */
  chapter(title) {
    this.#catchUp()
    console.log(`\n${title}`)
  }

  /**
   * @param {string} speaker
   * @param {string} text
   */
  say(speaker, text) {
    this.#catchUp()
    this.#print(speaker, text)
  }

  #catchUp() {
    const lines = this.#readLog().split('\n').slice(this.#linesShown, -1)
    this.#linesShown += lines.length
    for (const line of lines) this.#print('module', line.replace(/^\S+\s+[A-Z]+\s+/, ''))
  }

  /**
   * @param {string} speaker
   * @param {string} text
   */
  #print(speaker, text) {
    const seconds = ((Date.now() - this.#startedAt) / 1000).toFixed(1)
    console.log(`${seconds.padStart(6)}s  ${speaker.padEnd(7)} ${text}`)
  }
}

module.exports = { Narrator }
