'use strict'

// One panel a trace: demand as an area, and each rule's workers as a line.

const COLOURS = ['#0b62d6', '#e07000', '#2a9d6a']
const DEMAND_COLOUR = '#c9ced6'
const [LEFT, WIDTH, HEIGHT, TOP, PANEL_PITCH] = [40, 820, 130, 64, 182]

/** @typedef {{ name: string, demand: number[], runs: Array<{ workers: number[] }> }} Panel */

/** @type {(x: number, y: number, words: string | number, attributes?: string) => string} */
const text = (x, y, words, attributes = '') =>
  `<text x="${x}" y="${y}" ${attributes}>${String(words).replaceAll('&', '&amp;').replaceAll('<', '&lt;')}</text>`

/**
 * The highest value in each column of pixels, so that no short peak is averaged away.
 * @param {number[]} values
 */
function columnPeaks(values) {
  const start = (/** @type {number} */ column) => Math.floor((column * values.length) / WIDTH)
  return Array.from({ length: WIDTH }, (_, column) =>
    values.slice(start(column), start(column + 1)).reduce((a, b) => Math.max(a, b), values[start(column)]),
  )
}

/**
 * @param {Panel} panel
 * @param {number} index
 */
function drawPanel({ name, demand, runs }, index) {
  const series = [demand, ...runs.map(({ workers }) => workers)].map(columnPeaks)
  const highest = Math.ceil(Math.max(...series.flat()) / 4) * 4
  const y = (/** @type {number} */ value) => Math.round(HEIGHT * (1 - value / highest))
  const [area, ...lines] = series.map((peaks) => {
    const heights = peaks.map(y)
    const moves = heights.map((height, x) => (x > 0 && height !== heights[x - 1] ? `H${x}V${height}` : ''))
    return `M0 ${heights[0]}${moves.join('')}H${WIDTH}`
  })
  const minutes = demand.length / 60
  return [
    `<g transform="translate(${LEFT} ${TOP + index * PANEL_PITCH})">`,
    text(0, -8, name, 'font-weight="bold"'),
    `<path d="${area}V${HEIGHT}H0Z" fill="${DEMAND_COLOUR}"/>`,
    ...[0, highest / 2, highest].flatMap((value) => [
      `<path d="M0 ${y(value)}H${WIDTH}" stroke="#000" stroke-opacity=".12"/>`,
      text(-6, y(value) + 4, value, 'text-anchor="end"'),
    ]),
    // Ours comes first in the legend and is drawn last, on top.
    ...lines
      .map((line, rule) => `<path d="${line}" fill="none" stroke="${COLOURS[rule]}" stroke-width="${rule ? 1.2 : 2}"/>`)
      .reverse(),
    text(0, HEIGHT + 15, 0),
    text(WIDTH, HEIGHT + 15, `${Math.round(minutes)} min`, 'text-anchor="end"'),
    '</g>',
  ]
}

/**
 * @param {string[]} rules named in the order of each panel's runs
 * @param {Panel[]} panels
 */
function drawPlot(rules, panels) {
  const [width, height] = [WIDTH + LEFT + 20, TOP + panels.length * PANEL_PITCH - 24]
  const keys = [...rules.map((rule, index) => [`${rule}, workers`, COLOURS[index]]), ['demand, cores', DEMAND_COLOUR]]
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="12">`,
    `<rect width="${width}" height="${height}" fill="#fff"/>`,
    ...keys.flatMap(([label, colour], index) => [
      `<rect x="${LEFT + index * 215}" y="16" width="20" height="8" fill="${colour}"/>`,
      text(LEFT + index * 215 + 26, 24, label),
    ]),
    ...panels.flatMap(drawPanel),
    '</svg>\n',
  ].join('\n')
}

module.exports = { drawPlot }
