# boxd's default image: Python, uv, Node and git. `boxd image build` builds it, and adds its own uv to the context.
# The base is any Debian-like image. Node comes from the base if it has one, and otherwise from the distribution.
ARG BASE=node:lts-trixie-slim
FROM ${BASE}

RUN set -eu; \
    packages="python3 python3-venv python-is-python3 git ca-certificates tzdata"; \
    command -v node >/dev/null || packages="$packages nodejs npm"; \
    apt-get update -q; \
    DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
        -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io $packages; \
    apt-get clean; \
    rm -rf /var/lib/apt/lists/*

COPY uv uvx /usr/local/bin/
