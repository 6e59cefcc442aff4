'use strict'

/**
 * Prints a table as Markdown, which reads well in a terminal and can be pasted into the docs.
 * @param {string} title
 * @param {string[]} header
 * @param {Array<Array<string | number>>} rows
 */
function printTable(title, header, rows) {
  const widths = header.map((name, column) => Math.max(name.length, ...rows.map((row) => String(row[column]).length)))
  const lines = [header, widths.map((width) => '-'.repeat(width)), ...rows].map(
    (row) => `| ${row.map((cell, column) => String(cell).padEnd(widths[column])).join(' | ')} |`,
  )
  console.log(`\n${title}\n\n${lines.join('\n')}`)
}

/**
 * Prints the median and range of repeated timings.
 * @param {string} title
 * @param {Record<string, number[]>} timings in milliseconds, by row
 */
function printTimings(title, timings) {
  const rows = Object.entries(timings).map(([name, runs]) => {
    const sorted = [...runs].sort((a, b) => a - b)
    const figures = [sorted[Math.floor(sorted.length / 2)], sorted[0], sorted[sorted.length - 1]]
    return [name, ...figures.map((ms) => `${(ms / 1000).toFixed(2)} s`), runs.length]
  })
  printTable(title, ['', 'Median', 'Least', 'Most', 'Runs'], rows)
}

module.exports = { printTable, printTimings }
