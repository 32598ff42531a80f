# DATA=/my/photos docker compose up
# docs/deployment.md explains the variables, the profiles and the other two files.
name: feedline

x-confined: &confined
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-client: &client
  <<: *confined
  network_mode: none
  environment:
    FEEDLINE_SERVER: ipc:///run/feedline/server
  volumes:
    - sockets:/run/feedline:ro
  depends_on:
    server:
      condition: service_healthy

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  target: server
  args:
    BUILD_IMAGE:
    BASE_IMAGE:
    EXTRAS: ${EXTRAS:-server}

services:
  server:
    <<: *confined
    build: *build
    user: ${RUN_AS:-10001:10001}
    # Listen on the host's loopback. A published port would need the server to listen on the bridge.
    network_mode: host
    environment:
      FEEDLINE_BIND: ipc:///run/feedline/server,tcp://127.0.0.1:${SERVER_PORT:-5600}
      FEEDLINE_DEVICE: cpu
      FEEDLINE_SOCKET_DIR: /run/feedline
      # Any user may connect, but only from a container that mounts the volume.
      FEEDLINE_SOCKET_MODE: "666"
      # These take their values from the shell.
      FEEDLINE_CACHE:
      FEEDLINE_THREADS:
      FEEDLINE_METRICS:
      FEEDLINE_LOG_FORMAT:
    volumes:
      - type: bind
        source: ${DATA:?Set DATA to the absolute path of the folder to serve}
        target: /data
        read_only: true
        bind:
          create_host_path: false
      - cache:/var/cache/feedline
      - sockets:/run/feedline
    stop_grace_period: 15s
    restart: unless-stopped

  bench:
    <<: *client
    profiles: [bench]
    build: *build
    command: [bench, "${SOURCE:-.}"]
    healthcheck:
      disable: true

  trainer:
    <<: *client
    profiles: [train]
    build:
      <<: *build
      target: trainer
    command: ["${SOURCE:-.}"]

volumes:
  cache:
  sockets:
