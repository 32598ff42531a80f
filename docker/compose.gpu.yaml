# export DATA=/my/photos COMPOSE_FILE=compose.yaml:compose.gpu.yaml
# If you have a compose.override.yaml, add it to the end of COMPOSE_FILE.
x-one-gpu: &one-gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${GPU:-0}"]
          # The hardware JPEG decoder needs `video`.
          capabilities: [gpu, compute, utility, video]

services:
  server:
    environment:
      FEEDLINE_DEVICE: gpu
    deploy: *one-gpu

  trainer:
    deploy: *one-gpu
