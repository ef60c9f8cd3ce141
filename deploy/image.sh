#!/usr/bin/env bash
# Packs programs into an image archive, with no container engine:
#
#   deploy/image.sh NAME:TAG ARCHIVE.tar PROGRAM...
#
# The programs land in /, and the first is the entry point. Shared libraries that they need come
# along. The archive is an OCI layout that `docker load` reads too; equal inputs give equal bytes.
set -euo pipefail

if (($# < 3)) || [[ ${1##*/} != *:* || ! $1 =~ ^[a-zA-Z0-9._:/-]+$ ]]; then
    echo "usage: $0 NAME:TAG ARCHIVE.tar PROGRAM..." >&2
    exit 2
fi
name=$1 archive=$2
shift 2

case $(uname -m) in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) echo "$0: only x86_64 and aarch64 are supported" >&2; exit 1 ;;
esac

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/root" "$work/image/blobs/sha256"

pack() { tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"; }

# Stores standard input as a blob, and prints its digest.
store() {
    local digest
    digest=$(tee "$work/blob" | sha256sum | cut -d' ' -f1)
    mv "$work/blob" "$work/image/blobs/sha256/$digest"
    echo "$digest"
}

# Prints the fields of a descriptor: describe TYPE DIGEST
describe() {
    printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' \
        "$1" "$2" "$(stat -c %s "$work/image/blobs/sha256/$2")"
}

for program in "$@"; do
    install "$program" "$work/root/"
    # ldd names no file for a static program.
    for library in $(ldd "$program" 2>/dev/null | grep -o '/[^ ]*' || true); do
        install -D "$library" "$work/root$library"
    done
done

layer=$(pack -C "$work/root" . | store)
config=$(store <<JSON
{"architecture":"$architecture","os":"linux",
 "config":{"Entrypoint":["/$(basename "$1")"],"User":"65532:65532"},
 "rootfs":{"type":"layers","diff_ids":["sha256:$layer"]}}
JSON
)
manifest=$(store <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",
 "config":{$(describe config.v1+json "$config")},
 "layers":[{$(describe layer.v1.tar "$layer")}]}
JSON
)

echo '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"
cat >"$work/image/index.json" <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json",
 "manifests":[{$(describe manifest.v1+json "$manifest"),
  "annotations":{"io.containerd.image.name":"$name","org.opencontainers.image.ref.name":"${name##*:}"}}]}
JSON
cat >"$work/image/manifest.json" <<JSON
[{"Config":"blobs/sha256/$config","RepoTags":["$name"],"Layers":["blobs/sha256/$layer"]}]
JSON
pack --file "$archive" -C "$work/image" blobs index.json manifest.json oci-layout
