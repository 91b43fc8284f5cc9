#!/bin/sh
# Installs the Debian packages that the tests need, unless they are there already.
# Usage: install-packages.sh STAMP 'PACKAGES'. The file STAMP dates the last apt-get update.
set -eu
stamp=$1 packages=$2

fail() {
	echo "$*" >&2
	exit 1
}

command -v apt-get >/dev/null || fail "the tests build their images from Debian's packages, so they need a Debian or Ubuntu machine"
sudo=
if [ "$(id -u)" != 0 ]; then
	sudo=sudo
	command -v sudo >/dev/null || fail "the tests need root, or sudo, to make their hosts and users"
fi

missing=
for package in $packages; do
	[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
done
# Images are built on first use, from whatever apt's lists name; old lists name
# files that the archive no longer has.
if [ -n "$missing" ] || [ -z "$(find "$stamp" -mtime -1 2>/dev/null)" ]; then
	$sudo apt-get update -q || echo "going on with the package lists as they are" >&2
	mkdir -p "$(dirname "$stamp")"
	touch "$stamp"
fi
if [ -n "$missing" ]; then
	# shellcheck disable=SC2086 # a list of words
	$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
fi
