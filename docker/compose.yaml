# A cluster on one machine:
#   docker compose -f docker/compose.yaml up --build --scale pool=4
name: ringside

x-ringside: &ringside
  image: ringside
  pull_policy: never
  init: true
  volumes:
    - keys:/home/ringside/keys:ro

services:
  # Builds the image, makes the keys on the first start, and leaves them alone afterwards.
  keys:
    <<: *ringside
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [python, -m, orchestrator, pool, --make-keys, --keys, keys]
    volumes:
      - keys:/home/ringside/keys
    healthcheck:
      disable: true

  scheduler:
    <<: *ringside
    command:
      - dask
      - scheduler
      - --host=${SCHEDULER_HOST:-scheduler}
      - --port=${SCHEDULER_PORT:-8786}
      - --protocol=tls
      - --tls-ca-file=keys/dask.pem
      - --tls-cert=keys/dask.pem
      - --tls-key=keys/dask.pem
      # Dask's web pages have no authentication, so they stay inside the container.
      - --no-dashboard
      - --dashboard-address=127.0.0.1:${SCHEDULER_HTTP_PORT:-8787}
    ports:
      - 127.0.0.1:${SCHEDULER_PORT:-8786}:${SCHEDULER_PORT:-8786}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1", ${SCHEDULER_HTTP_PORT:-8787});
          c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 2s
      start_period: 30s
    restart: unless-stopped
    depends_on:
      keys:
        condition: service_completed_successfully

  # Keeps the image's health check.
  pool:
    <<: *ringside
    command:
      - python
      - -m
      - orchestrator
      - pool
      - --join=tls://${SCHEDULER_HOST:-scheduler}:${SCHEDULER_PORT:-8786}
      - --keys=keys
      - --device=${POOL_DEVICES:-0-1}
    restart: unless-stopped
    depends_on:
      scheduler:
        condition: service_healthy

  # Runs a small sweep and exits. `docker compose run client COMMAND` runs your own.
  client:
    <<: *ringside
    command:
      - python
      - -m
      - orchestrator
      - sweep
      - vector_example
      - --scheduler=tls://${SCHEDULER_HOST:-scheduler}:${SCHEDULER_PORT:-8786}
      - --keys=keys
      - --repeat=4
    healthcheck:
      disable: true
    depends_on:
      pool:
        condition: service_healthy

volumes:
  keys:
