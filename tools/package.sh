#!/bin/sh
# Makes a tarball and a .deb of an installed tree. The same tree,
# SOURCE_DATE_EPOCH and MAINTAINER give the same bytes.
# Usage: package.sh ROOT VERSION ARCH OUTPUT, where ROOT holds usr/bin/kelp.
set -eu
root=$1 version=$2 arch=$3 out=$4
name=kelp-$version-linux-$arch
export LC_ALL=C

if ! printf %s "${MAINTAINER:-}" | grep -qzxE '[^<>[:cntrl:]]+ <[^<>[:space:]]+@[^<>[:space:]]+>'; then
	echo "the .deb needs a maintainer, not '${MAINTAINER:-}'; give make MAINTAINER='NAME <ADDRESS>'" >&2
	exit 1
fi

chmod -R u=rwX,go=rX "$root"
tar --create --directory "$root/usr" --transform "s|^\.|$name|" --format gnu --sort name \
	--owner 0 --group 0 --numeric-owner --mtime "@$SOURCE_DATE_EPOCH" --use-compress-program 'gzip -n' --file "$out/$name.tar.gz" .
cp "$root/usr/share/doc/kelp/sbom.cdx.json" "$out/$name.cdx.json"

# A Debian version starts with a digit and has no hyphen. A commit with no tag
# before it sorts by its date, and before every release.
case $version in
v[0-9]*) debian=$(echo "${version#v}" | sed -E 's/-(alpha|beta|rc)/~\1/; s/-/+/g') ;;
*) debian=0~$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S)+$(echo "$version" | tr - +) ;;
esac

gzip -9n "$root"/usr/share/man/man1/*.1
mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"
mv "$root/usr/share/doc/kelp/LICENSE" "$root/usr/share/doc/kelp/copyright"
mkdir "$root/DEBIAN"
(cd "$root" && find usr -type f | sort | xargs md5sum) >"$root/DEBIAN/md5sums"
cat >"$root/DEBIAN/control" <<EOF
Package: kelp
Version: $debian
Architecture: $arch
Maintainer: $MAINTAINER
Installed-Size: $(find "$root/usr" -type f -printf '%s\n' | awk '{ kib += int($1 / 1024) + 1 } END { print kib }')
Recommends: uidmap, ca-certificates
Section: admin
Priority: optional
Description: rootless Kubernetes in one file
 kelp runs upstream Kubernetes as an ordinary user, with every component in
 a user namespace. It needs no container engine, systemd or cgroup delegation.
 This package starts nothing: a user types "kelp up".
EOF
chmod -R u=rwX,go=rX "$root/DEBIAN"
find "$root" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/kelp_${debian}_$arch.deb" >/dev/null
