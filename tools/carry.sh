#!/bin/sh
# Copies the build host's busybox and nft into the payload folder $1, with the
# libraries that they need and the licences of their packages.
set -eu
out=$1
PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$out/bin" "$out/lib" "$out/libexec" "$out/licenses"

need() {
	command -v "$1" || { echo "the build needs $1; run: make deps" >&2; exit 1; }
}

licence() {
	real=$(realpath "$1")
	if command -v dpkg-query >/dev/null; then
		# With a merged /usr, dpkg may know a file by either of its names.
		package=$({ dpkg-query -S "$real" || dpkg-query -S "${real#/usr}"; } 2>/dev/null | tail -n 1 | cut -d: -f1)
		cp "/usr/share/doc/$package/copyright" "$out/licenses/$package"
	elif command -v rpm >/dev/null; then
		rpm -qf --licensefiles "$real" | xargs -r cat >"$out/licenses/$(rpm -qf --qf '%{NAME}' "$real")"
	else
		echo "warning: found no licence for $1; do not pass this build on" >&2
	fi
}

busybox=$(need busybox)
if ldd "$busybox" >/dev/null 2>&1; then
	echo "$busybox is not static; run: make deps" >&2
	exit 1
fi
cp "$busybox" "$out/bin/busybox"
licence "$busybox"

# No distribution has a static nft, so it comes with its own loader.
nft=$(need nft)
cp "$nft" "$out/libexec/nft"
licence "$nft"
for library in $(ldd "$nft" | grep -o '/[^ ]*'); do
	case $library in
	*/ld-*) cp "$library" "$out/lib/ld.so" ;;
	*) cp "$library" "$out/lib/" ;;
	esac
	licence "$library"
done

wrapper() {
	printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$out/bin/$1"
	chmod 755 "$out/bin/$1"
}
wrapper kubectl "/kelp/payload/bin/kelp-kube kubectl"
wrapper nft "/kelp/payload/bin/kelp-nft /kelp/payload/lib/ld.so --library-path /kelp/payload/lib /kelp/payload/libexec/nft"
