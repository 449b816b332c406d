# export GPU_GROUP=$(stat -c %g /dev/dri/renderD128)
# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
#
# BASE and DRIVERS choose another driver than Mesa's, and GPU_DEVICE another device file.
services:
  server:
    build:
      context: ..
      args: [BASE, DRIVERS]
    devices: ["${GPU_DEVICE:-/dev/dri}"]
    group_add: ["${GPU_GROUP:?set it to the number of the render group}"]
    environment:
      CLINFER_DEVICE: gpu # with no GPU it stops, and does not use the CPU
