FROM rust:1.100-bookworm AS build
WORKDIR /build
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
# Time zone rules are read from the system, so each rebuild of the image updates them.
RUN apt-get update && apt-get install --yes --no-install-recommends tzdata && rm -rf /var/lib/apt/lists/*
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/order-release /usr/local/bin/
COPY config /etc/order-release
# A numeric UID, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 7370
ENTRYPOINT ["order-release"]
CMD ["run"]
