# From the repository's root: docker build --file docker/Dockerfile --tag feedline .

# Both images need the same version of Python, with venv. BUILD_IMAGE also needs a C compiler.
ARG BUILD_IMAGE=python:3.12-bookworm
ARG BASE_IMAGE=python:3.12-slim-bookworm

FROM $BUILD_IMAGE AS build
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY protocol protocol
COPY loader loader
COPY server server
COPY clients clients
RUN python3 -m venv /src/.venv \
    && /src/.venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .
COPY constraints.txt /wheels/


# The client alone, which is all that a trainer's image needs.
FROM $BASE_IMAGE AS client
COPY --from=build /wheels /wheels
ENV PATH=/opt/feedline/bin:$PATH
RUN python3 -m venv /opt/feedline \
    && pip install --no-cache-dir --constraint /wheels/constraints.txt /wheels/*.whl
# These let the container run as any user, even one with no entry in /etc/passwd.
ENV HOME=/tmp USER=feedline
# GKE mounts NVIDIA's driver here, and does not tell the dynamic linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin


FROM client AS server
# server-cuda12 for a driver older than CUDA 13; further extras follow after commas.
ARG EXTRAS=server
# A failed compile does not fail an install, so the last line checks that the C kernel was built.
RUN set -- /wheels/*.whl \
    && pip install --no-cache-dir --constraint /wheels/constraints.txt "$1[$EXTRAS]" \
    && python3 -c "import feedline_loader.engines.cpu._kernel"
# A new volume inherits its folder's mode, and any user must be able to write to it.
RUN install -d -m 1777 /var/cache/feedline /run/feedline && install -d /data
ENV FEEDLINE_ROOT=/data FEEDLINE_CACHE_DIR=/var/cache/feedline
# Without `video`, the container lacks libnvcuvid, and nvJPEG silently skips the hardware decoder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 10001:10001
HEALTHCHECK --interval=10s --timeout=20s --start-period=300s CMD ["feedline", "status"]
ENTRYPOINT ["feedline"]
CMD ["serve"]


# After the server, because without BuildKit every stage before the target is built too.
FROM client AS trainer
# The version is in constraints.txt.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint /wheels/constraints.txt torch
COPY examples/train_pytorch.py /opt/feedline/
# COPY keeps the checkout's permissions, which may shut out other users.
RUN chmod 644 /opt/feedline/train_pytorch.py
USER 10002:10002
ENTRYPOINT ["python3", "/opt/feedline/train_pytorch.py"]


# The default target.
FROM server
