# Build from the repository's root: docs/guides/deploying.md has the commands.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin kerolox && tools/docker/collect target/release/kerolox /image

# The program and the C library, with no shell. tests/deploy builds this stage from a program that is already built.
FROM scratch
COPY --from=build /image/root/ /
COPY --from=build --chown=10911:10911 /image/data/ /var/lib/kerolox/
USER 10911:10911

# These addresses are in the container's own network. What the outside reaches is up to `docker run --publish`.
# Other containers can reach the ports, so the broker starts only with accounts and a token, or with
# KEROLOX_ALLOW_ANONYMOUS=true.
ENV PATH=/usr/local/bin \
    KEROLOX_DATA_DIR=/var/lib/kerolox \
    KEROLOX_LISTEN=0.0.0.0:10911 \
    KEROLOX_GRPC_LISTEN=0.0.0.0:8081 \
    KEROLOX_NAMESRV_LISTEN=0.0.0.0:9876 \
    KEROLOX_HTTP_LISTEN=0.0.0.0:9878
VOLUME /var/lib/kerolox
EXPOSE 8081 9876 9878 10909 10911 10912

HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD ["kerolox", "health"]
ENTRYPOINT ["kerolox"]
CMD ["serve"]
