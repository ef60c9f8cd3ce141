# ulb's image, for amd64 or arm64:
#
#   docker build --file Containerfile --tag localhost/ulb:0.1.0 .
#   buildah build --tag localhost/ulb:0.1.0 .
#
# `make dist` packs the same programs with no container engine.

# Any Debian image with rustup will do, if its apt sources have llvm-22-dev. Where buildah has no
# default registry, give it the image's full name: --build-arg BUILDER=REGISTRY/library/rust:1.95-bookworm
ARG BUILDER=rust:1.95-bookworm

FROM $BUILDER AS build
WORKDIR /src
# The tools change seldom, so they get a layer of their own.
COPY scripts/setup.sh scripts/conda_install.py scripts/
RUN scripts/setup.sh build
COPY . .
RUN scripts/build-static.sh /out

FROM scratch
COPY --from=build /out/ulb-agent /out/ulb-operator /
USER 65532:65532
ENTRYPOINT ["/ulb-agent"]
