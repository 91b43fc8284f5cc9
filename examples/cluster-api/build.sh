#!/bin/sh
# Builds Cluster API's core controller from its Go module. It leaves an image
# archive and upstream's manifests in the folder $1, and needs only Go and tar.
set -eu
[ $# = 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p "$1"
out=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")"

CGO_ENABLED=0 go build -ldflags '-s -w' -o "$work/manager" sigs.k8s.io/cluster-api/core
mkdir -p "$out/config"
cp -R --no-preserve=mode "$(go list -m -f '{{.Dir}}' sigs.k8s.io/cluster-api)/core/config/." "$out/config"

tar -C "$work" --owner 0 --group 0 --mode 755 -cf "$work/layer.tar" manager
printf '{"os": "linux", "architecture": "%s", "config": {}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
	"$(go env GOARCH)" "$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)" >"$work/config.json"
echo '[{"Config": "config.json", "RepoTags": ["localhost/cluster-api:1"], "Layers": ["layer.tar"]}]' >"$work/manifest.json"
tar -C "$work" -cf "$out/image.tar" manifest.json config.json layer.tar
