#!/bin/sh
# Unpacks another architecture's packages, and all that they need, into a
# folder. It needs no root and installs nothing: apt and dpkg keep their lists
# in that folder too.
# Usage: sysroot.sh ARCH FOLDER PACKAGE...
set -eu
arch=$1 final=$(realpath -m "$2")
shift 2
root=$final.partial
dpkg=$root/var/lib/dpkg
rm -rf "$root" "$final"
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial" "$dpkg/info"
: >"$dpkg/status"

# A configuration of its own leaves out the machine's hooks, which expect root.
apt-config dump Acquire >"$root/apt/conf"
cat >>"$root/apt/conf" <<EOF
Dir::Etc::Parts "/dev/null";
Dir::Etc::Main "/dev/null";
Dir::State "$root/apt";
Dir::State::status "$dpkg/status";
Dir::Cache "$root/apt";
APT::Architecture "$arch";
APT::Architectures { "$arch"; };
EOF
export APT_CONFIG="$root/apt/conf"
apt-get update -qq || echo "going on with the package lists that came" >&2
apt-get install -qq --download-only --no-install-recommends "$@"

for deb in "$root"/apt/archives/*.deb; do
	dpkg-deb --vextract "$deb" "$root" | sed 's|^\./$|./.|; s|^\.||; s|/$||' >"$dpkg/info/$(dpkg-deb --field "$deb" Package).list"
	{ dpkg-deb --field "$deb" && printf 'Status: install ok installed\n\n'; } >>"$dpkg/status"
done
rm -r "$root/apt"
mv "$root" "$final"
