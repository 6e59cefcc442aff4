'use strict'
// Models of two other scalers' rules, at their default settings. Neither is the scaler's own code.

const { mean, sum } = require('./model.js')

/**
 * pm2-smartscale: each worker's CPU is a mean of its last 30 samples, and the mean of those moves the app by one.
 * @param {number} ceiling
 * @returns {import('./model').Rule}
 */
function smartscale(ceiling) {
  const [window, growAt, shrinkBelow, growPause, shrinkPause] = [30, 70, 30, 30, 180]
  /** @type {Map<number, number[]>} */
  let histories = new Map()
  let [grewAt, movedAt] = [0, 0]

  return (now, workers) => {
    histories = new Map(workers.map(({ id, cpu }) => [id, [...(histories.get(id) ?? []), cpu].slice(-window)]))
    const cpu = mean([...histories.values()].map(mean))
    if (cpu >= growAt && workers.length < ceiling && now - grewAt > growPause) {
      grewAt = movedAt = now
      return workers.length + 1
    }
    if (cpu < shrinkBelow && workers.length > 1 && now - movedAt > shrinkPause) {
      movedAt = now
      return workers.length - 1
    }
    return workers.length
  }
}

/**
 * Kubernetes' Horizontal Pod Autoscaler with a 70% CPU target: proportional, every 15 s, on that period's mean.
 * It grows by at most four or a doubling, and shrinks to the highest recommendation of the last 300 s.
 * @param {number} ceiling
 * @returns {import('./model').Rule}
 */
function hpa(ceiling) {
  const [period, target, tolerance, stabilisation] = [15, 70, 0.1, 300]
  /** @type {number[]} */
  let totals = []
  /** @type {number[]} */
  let recommendations = []

  return (now, workers) => {
    const count = workers.length
    totals.push(sum(workers.filter(({ serving }) => serving).map(({ cpu }) => cpu)))
    if (now % period !== 0) return count

    const needed = mean(totals) / target
    totals = []
    const recommended = Math.abs(needed / count - 1) <= tolerance ? count : Math.max(1, Math.ceil(needed))
    recommendations = [...recommendations, recommended].slice(-stabilisation / period)
    if (recommended > count) return Math.min(recommended, Math.max(2 * count, count + 4), ceiling)
    return Math.min(count, Math.max(...recommendations))
  }
}

module.exports = { smartscale, hpa }
