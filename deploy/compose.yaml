# export CLINFER_TOKEN=$(openssl rand -hex 16)
# docker compose -f deploy/compose.yaml up --build
#
# The dashboard is at http://localhost:3000. MODELS is a folder to serve in place of the demo's network.
# HTTP is at http://localhost:8000, or at HTTP_PORT. It runs on the CPU; compose.gpu.yaml gives it a GPU.
name: clinfer

x-clinfer: &clinfer
  build: ..
  environment:
    CLINFER_TOKEN: ${CLINFER_TOKEN:?set it to a secret of your choice}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  server:
    <<: *clinfer
    command: [serve, /models, --http-port=8000]
    ports: ["127.0.0.1:${HTTP_PORT:-8000}:8000", "127.0.0.1:8001:8001"]
    volumes:
      - ${MODELS:-../server/clinfer_server/cli/digits}:/models:ro
      - cache:/var/cache/clinfer
      - socket:/run/clinfer
    stop_grace_period: 30s

  # Shared memory crosses containers through the socket's folder alone.
  cameras:
    <<: *clinfer
    entrypoint: [python, /examples/camera_pipeline.py, --address=server:8001, --frames=100000]
    volumes:
      - ../examples:/examples:ro
      - socket:/run/clinfer
    healthcheck: { disable: true }
    logging: { driver: local }
    depends_on:
      server: { condition: service_healthy }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    secrets: [token]

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/clinfer.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/clinfer.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/clinfer.yaml:ro
      - ./grafana/dashboard.json:/dashboards/clinfer.json:ro

volumes:
  cache:
  socket:

secrets:
  token: { environment: CLINFER_TOKEN }
