# Serves other machines, and only those with a key:
# export DATA=/my/photos KEYS=/my/keys RUN_AS=$(id -u):$(id -g)
# export COMPOSE_FILE=compose.yaml:compose.keys.yaml
# If you have a compose.override.yaml, add it to the end of COMPOSE_FILE.
x-keyed-client: &keyed-client
  user: ${RUN_AS}
  environment:
    FEEDLINE_KEY: /keys/client.key
  volumes:
    - type: bind
      source: ${KEYS}/client.key
      target: /keys/client.key
      read_only: true
      bind:
        create_host_path: false

services:
  server:
    user: ${RUN_AS:?Set RUN_AS to the UID:GID that owns the keys}
    environment:
      FEEDLINE_BIND: ipc:///run/feedline/server,tcp://0.0.0.0:${SERVER_PORT:-5600}
      FEEDLINE_KEYS: /keys
    volumes:
      - type: bind
        source: ${KEYS:?Set KEYS to the absolute path of a folder from feedline keygen}
        target: /keys
        read_only: true
        bind:
          create_host_path: false

  bench: *keyed-client
  trainer: *keyed-client
