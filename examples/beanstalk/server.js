'use strict'

require('node:http')
  .createServer((_request, response) => response.end('ok\n'))
  .listen(Number(process.env.PORT), '127.0.0.1') // Beanstalk's nginx is in front.
