'use strict'

const { ApiError } = require('./wire.js')

/** @type {import('./api.js').Operations} */
const BEANSTALK = {
  // Ids only: the reply says nothing of an instance's state or health.
  DescribeEnvironmentResources(cloud, { EnvironmentName }) {
    const groups = cloud.groups.filter(({ beanstalkEnvironment }) => beanstalkEnvironment === EnvironmentName)
    if (!EnvironmentName || groups.length === 0) {
      throw new ApiError(400, 'InvalidParameterValue', `No Environment found for '${EnvironmentName}'.`)
    }
    const members = cloud.instances.filter(({ group }) => group && groups.includes(group))
    const EnvironmentResources = {
      EnvironmentName,
      AutoScalingGroups: groups.map(({ name }) => ({ Name: name })),
      Instances: members.map(({ id }) => ({ Id: id })).reverse(),
    }
    return { EnvironmentResources }
  },
}

module.exports = { BEANSTALK }
