# The image that `inject --on kubernetes` needs, but for your program and its files. The context is the directory of a
# built faultload, and BASE must have a C library no older than the one that it was built with:
#
#   cargo build --release && docker build -f Containerfile -t faultload target/release
ARG BASE=docker.io/library/debian:stable-slim
FROM ${BASE}
COPY faultload /usr/local/bin/faultload
WORKDIR /work
ENTRYPOINT ["faultload"]
