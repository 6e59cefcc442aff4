'use strict'

// node scripts/stage-release.js TAG REPOSITORY_URL
// For the release workflow: copies each binary in artifacts/ into its package under npm/, and makes the main package
// depend on those. The dependencies are never committed, since `npm ci` cannot lock a version that is not published.

const fs = require('node:fs')
const path = require('node:path')
const { ROOT, fail } = require('./lib/run.js')

/** @param {string} directory */
const readManifest = (directory) => JSON.parse(fs.readFileSync(path.join(directory, 'package.json'), 'utf8'))

/**
 * @param {string} directory
 * @param {object} changes
 */
function updateManifest(directory, changes) {
  const manifest = { ...readManifest(directory), ...changes }
  fs.writeFileSync(path.join(directory, 'package.json'), `${JSON.stringify(manifest, null, 2)}\n`)
}

const [tag, url] = process.argv.slice(2)
if (!url) fail('Usage: node scripts/stage-release.js TAG REPOSITORY_URL')

const { version, files } = readManifest(ROOT)
const crateVersion = fs.readFileSync(path.join(ROOT, 'Cargo.toml'), 'utf8').match(/^version = "(.*)"/m)?.[1]
if (tag !== `v${version}` || crateVersion !== version) {
  fail(`The versions differ: the tag is ${tag}, package.json has ${version} and Cargo.toml has ${crateVersion}.`)
}

const platforms = fs.readdirSync(path.join(ROOT, 'npm')).map((platform) => {
  const directory = path.join(ROOT, 'npm', platform)
  const { name, main } = readManifest(directory)
  const binary = path.join(ROOT, 'artifacts', main)
  if (!fs.existsSync(binary)) fail(`${binary} is missing.`)
  return { directory, name, binary }
})

// npm checks provenance against this field.
const repository = { type: 'git', url: `git+${url}.git` }
for (const { directory, binary } of platforms) {
  for (const file of [binary, path.join(ROOT, 'LICENSE')]) {
    fs.copyFileSync(file, path.join(directory, path.basename(file)))
  }
  updateManifest(directory, { version, repository })
}
updateManifest(ROOT, {
  repository,
  files: files.filter((/** @type {string} */ pattern) => !pattern.endsWith('.node')),
  optionalDependencies: Object.fromEntries(platforms.map(({ name }) => [name, version])),
})
