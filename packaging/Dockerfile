# From the repository's root: docker build -f packaging/Dockerfile -t ebbgate:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin ebbgate

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/ebbgate /usr/bin/
RUN useradd --uid 9900 --user-group --create-home --home-dir /var/lib/ebbgate ebbgate
# The default state directory is then /var/lib/ebbgate.
ENV XDG_STATE_HOME=/var/lib
USER 9900
ENTRYPOINT ["ebbgate"]
CMD ["run", "--config", "/etc/ebbgate/ebbgate.toml"]
