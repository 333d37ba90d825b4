# PostgreSQL, one listener and two workers. See docs/operations.md.
name: cotbox-clinic

x-node: &node
  build: .
  restart: unless-stopped
  stop_grace_period: 90s
  depends_on:
    database:
      condition: service_healthy
  environment:
    COTBOX_CONFIG: /etc/cotbox/config.toml
    COTBOX_DATABASE_URL: postgresql://cotbox@database/cotbox
    PGPASSWORD: ${COTBOX_DATABASE_PASSWORD:?choose a password for the database}
  volumes:
    - data:/data
    - ./site:/etc/cotbox:ro

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: cotbox
      POSTGRES_PASSWORD: ${COTBOX_DATABASE_PASSWORD:?choose a password for the database}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cotbox]
      interval: 5s
      retries: 12

  listener:
    <<: *node
    command: [listen, --no-worker]
    ports:
      - "11112:11112"

  worker:
    <<: *node
    command: [worker, --status-port, "11180"]
    deploy:
      replicas: 2

volumes:
  data:
  database:
