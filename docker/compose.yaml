# The gateway, Triton, Redis and Prometheus on one machine. docs/guides/deploying.md has the steps.
name: rankline

services:
  gateway:
    build: {context: .., dockerfile: docker/gateway.Dockerfile}
    command:
      - serve
      - --repository=/data/models
      - --host=0.0.0.0
      - --triton-url=triton:8001
      - --workers=${RANKLINE_WORKERS:-2}
    environment:
      RANKLINE_STORE: redis://redis:6379/0
      RANKLINE_READ_KEYS: ${RANKLINE_READ_KEYS:?put it in docker/.env},${RANKLINE_METRICS_KEY:?put it in docker/.env}
      RANKLINE_WRITE_KEYS: ${RANKLINE_WRITE_KEYS:?put it in docker/.env}
      RANKLINE_TRITON_SOCKET: /run/triton/http
    ports: ["${RANKLINE_ADDRESS:-127.0.0.1:8080}:8080"]
    # Writable, because erasing a user changes the history snapshots.
    volumes: ["data:/data", "triton:/run/triton"]
    depends_on:
      redis: {condition: service_healthy}
      triton: {condition: service_healthy}
    init: true
    restart: unless-stopped
    stop_grace_period: 20s

  triton:
    build: {context: .., dockerfile: docker/triton.Dockerfile}
    environment:
      RANKLINE_TRITON_SOCKET: /run/triton/http
    volumes: ["data:/data:ro", "triton:/run/triton"]
    shm_size: 1gb
    init: true
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    # An event is on the disk before it is acknowledged, and is never evicted.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 60s
    volumes: ["redis:/data"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [metrics_key]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  # Runs only when named: docker compose run --rm rankline train /input/events.csv --out runs/first
  rankline:
    build: {context: .., dockerfile: docker/training.Dockerfile}
    profiles: [tools]
    volumes:
      - data:/data
      - ${RANKLINE_INPUT:-../rankline/data/online-retail}:/input:ro
    shm_size: 1gb
    init: true

secrets:
  metrics_key: {environment: RANKLINE_METRICS_KEY}

volumes:
  data:
  prometheus:
  redis:
  triton:
