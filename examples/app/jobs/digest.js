'use strict'

// PM2_LIFECYCLE_SLOT is the scheduled instant. It is the same on every host and for a late run,
// so take the period to report on from it, and not from the clock.
console.log(`digest sent for ${process.env.PM2_LIFECYCLE_SLOT}`)
