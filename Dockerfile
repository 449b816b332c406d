# docs/deployment.md says how to run this image, and how to give it a GPU.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
RUN python3 -m venv /opt/clinfer
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY client client
COPY server server
RUN /opt/clinfer/bin/pip install --no-cache-dir --constraint requirements.lock . \
    && /opt/clinfer/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
# Debian's packages of OpenCL drivers. NVIDIA's container toolkit brings its own, but does not register it.
ARG DRIVERS="pocl-opencl-icd mesa-opencl-icd"
# mesa.icd is Clover, which lists AMD's GPUs and cannot build the kernels.
RUN apt-get update && apt-get install -y --no-install-recommends python3 ${DRIVERS} \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && rm -f /etc/OpenCL/vendors/mesa.icd \
    && mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/clinfer clinfer \
    && install -d -o clinfer -g clinfer /var/cache/clinfer /run/clinfer /models
COPY --from=build /opt/clinfer /opt/clinfer

# It listens on every address, so it does not start without CLINFER_TOKEN or --insecure.
# Mesa's rusticl lists only the GPUs of the drivers that are named here.
ENV PATH=/opt/clinfer/bin:$PATH \
    CLINFER_HOST=0.0.0.0 \
    CLINFER_SOCKET=/run/clinfer/socket \
    XDG_CACHE_HOME=/var/cache/clinfer \
    RUSTICL_ENABLE=radeonsi,iris,panfrost,panthor,freedreno,v3d \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /var/cache/clinfer
EXPOSE 8001 8002
HEALTHCHECK --start-period=10m --timeout=10s CMD clinfer health --address "127.0.0.1:${CLINFER_PORT:-8001}"
ENTRYPOINT ["clinfer"]
CMD ["serve", "/models"]
