# DATA=/my/photos docker compose -f compose.yaml -f compose.gpu.yaml up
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
