#!/usr/bin/env bash
# Packs programs into an image archive, with no container engine:
#
#   deploy/image.sh NAME:TAG ARCHIVE.tar PROGRAM...
#
# The programs land in /, and the first is the entry point. Shared libraries that they need come
# along. The archive is an OCI layout that `docker load` reads too; equal inputs give equal bytes.
# Static programs of both amd64 and arm64 give an index of two images, which is an OCI layout only.
set -euo pipefail

if (($# < 3)) || [[ ${1##*/} != *:* || ! $1 =~ ^[a-zA-Z0-9._:/-]+$ ]]; then
    echo "usage: $0 NAME:TAG ARCHIVE.tar PROGRAM..." >&2
    exit 2
fi
name=$1 archive=$2
shift 2

umask 022
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/roots" "$work/image/blobs/sha256"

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

# Reads the machine from an ELF header.
architecture_of() {
    case $(od -An -tx1 -j18 -N2 "$1") in
        ' 3e 00') echo amd64 ;;
        ' b7 00') echo arm64 ;;
        *) echo "$0: $1 is no program for amd64 or arm64" >&2; return 1 ;;
    esac
}

for program in "$@"; do
    root=$work/roots/$(architecture_of "$program")
    install -D -t "$root" "$program"
    # ldd names no file for a static program.
    for library in $(ldd "$program" 2>/dev/null | grep -o '/[^ ]*' || true); do
        install -D "$library" "$root$library"
    done
done

images=()
for root in "$work"/roots/*; do
    platform="\"architecture\":\"${root##*/}\",\"os\":\"linux\""
    # A shell finds the other programs by their names, as it would in any other image.
    environment=
    [[ ! -e $root/sh ]] || environment='"Env":["PATH=/"],'
    layer=$(pack -C "$root" . | store)
    config=$(store <<JSON
{$platform,
 "config":{"Entrypoint":["/$(basename "$1")"],$environment"User":"65532:65532"},
 "rootfs":{"type":"layers","diff_ids":["sha256:$layer"]}}
JSON
    )
    manifest=$(store <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",
 "config":{$(describe config.v1+json "$config")},
 "layers":[{$(describe layer.v1.tar "$layer")}]}
JSON
    )
    images+=("{$(describe manifest.v1+json "$manifest"),\"platform\":{$platform}}")
done

index() { echo "{\"schemaVersion\":2,\"mediaType\":\"application/vnd.oci.image.index.v1+json\",\"manifests\":[$1]}"; }

if ((${#images[@]} == 1)); then
    named=$(describe manifest.v1+json "$manifest")
    cat >"$work/image/manifest.json" <<JSON
[{"Config":"blobs/sha256/$config","RepoTags":["$name"],"Layers":["blobs/sha256/$layer"]}]
JSON
else
    named=$(describe index.v1+json "$(index "${images[0]},${images[1]}" | store)")
fi
names="\"io.containerd.image.name\":\"$name\",\"org.opencontainers.image.ref.name\":\"${name##*:}\""
index "{$named,\"annotations\":{$names}}" >"$work/image/index.json"
echo '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"
(cd "$work/image" && pack -- *) >"$archive"
