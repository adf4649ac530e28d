# RabbitMQ, PostgreSQL, the worker and optionally Redis on one machine. The default password is
# public, so every port is published on loopback only.
services:
  rabbitmq:
    image: rabbitmq:4.2-management
    # RabbitMQ names its data directory after the host name, which must stay the same when the container is recreated.
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: shop
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-shop}
      # Disables busy waiting in the Erlang schedulers, which would take CPU time from the worker and the database.
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: +sbwt none +sbwtdcpu none +sbwtdio none
    ports:
      - "127.0.0.1:${AMQP_PORT:-5672}:5672"
      - "127.0.0.1:${MANAGEMENT_PORT:-15672}:15672"
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./deploy/rabbitmq/advanced.config:/etc/rabbitmq/advanced.config:ro
    healthcheck:
      # The AMQP port opens at the end of startup. rabbitmq-diagnostics would boot a second Erlang VM for every check.
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5672"]
      interval: 5s
      timeout: 5s
      retries: 12
      start_period: 30s
    restart: unless-stopped

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-shop}
      POSTGRES_DB: shop
    ports:
      - "127.0.0.1:${POSTGRES_PORT:-5432}:5432"
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP, because the temporary server that initializes the database already accepts connections on the Unix socket.
      test: ["CMD", "pg_isready", "-q", "-h", "127.0.0.1", "-U", "shop"]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  # Started by `docker compose --profile redis up`. docs/flash-sale.md uses it.
  redis:
    profiles: [redis]
    image: redis:8.8
    # With `appendfsync always`, a restart loses no restored stock. The default policy, noeviction, keeps the markers.
    command: ["redis-server", "--appendonly", "yes", "--appendfsync", "always", "--requirepass", "${REDIS_PASSWORD:-shop}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-shop}
    ports:
      - "127.0.0.1:${REDIS_PORT:-6379}:6379"
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -qx PONG"]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  worker:
    build: .
    environment:
      AMQP_URL: amqp://shop:${RABBITMQ_PASSWORD:-shop}@rabbitmq:5672/%2f
      DATABASE_URL: postgres://shop:${POSTGRES_PASSWORD:-shop}@postgres:5432/shop
      # Ignored unless the configuration has a Redis action.
      REDIS_URL: redis://:${REDIS_PASSWORD:-shop}@redis:6379/0
      ORDER_RELEASE__HTTP__LISTEN: 0.0.0.0:7370
    ports:
      - "127.0.0.1:${WORKER_PORT:-7370}:7370"
    depends_on:
      rabbitmq:
        condition: service_healthy
      postgres:
        condition: service_healthy
    healthcheck:
      # The image has no curl, so bash sends the request through /dev/tcp.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/7370 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && head -n 1 <&3 | grep -q ' 200 '
      interval: 5s
      timeout: 5s
      retries: 6
    # Lets the worker finish in-flight work before SIGKILL.
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  rabbitmq:
  postgres:
  redis:
