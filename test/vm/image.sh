#!/bin/bash
# Usage: image.sh DIR
# Builds the guest in the new folder DIR: a stock Debian 12 with systemd and its
# own kernel, as the files kernel, initrd and disk, and an SSH key for its users.
set -euo pipefail
umask 022
dir=$1

# debootstrap mounts /proc; in a namespace, no failure can leave it behind.
[ -n "${IN_NAMESPACE-}" ] || exec env IN_NAMESPACE=1 unshare --mount --pid --fork --kill-child --mount-proc "$0" "$@"

mkdir -p "$(dirname "$dir")"
work=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
put() { mkdir -p "$(dirname "$root$1")" && cat >"$root$1"; }

put /etc/initramfs-tools/conf.d/small <<<'MODULES=list'
put /usr/share/initramfs-tools/modules.d/disk <<<$'virtio_pci\nvirtio_blk\next4\ncrc32c_generic'
packages=(linux-image-amd64 systemd systemd-sysv udev dbus dbus-user-session libpam-systemd apparmor
	openssh-server uidmap procps iproute2 curl jq zstd)
debootstrap --variant=minbase --include="$(IFS=,; echo "${packages[*]}")" bookworm "$root" >"$work/log" 2>&1 ||
	{ tail -n 20 "$work/log" "$root/debootstrap/debootstrap.log" >&2; exit 1; }

put /etc/hostname <<<guest
put /etc/hosts <<<$'127.0.0.1 localhost guest\n::1 localhost'
put /etc/resolv.conf </dev/null
put /etc/fstab <<<'/dev/vda / ext4 defaults 0 0'
put /etc/systemd/network/wired.network <<<$'[Match]\nType=ether\nName=e*\n[Network]\nDHCP=ipv4'
chroot "$root" systemctl --quiet enable systemd-networkd
chroot "$root" systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer systemd-networkd-wait-online.service

mkdir "$work/out"
ssh-keygen -q -t ed25519 -N '' -C '' -f "$work/out/key"
put /etc/ssh/authorized_keys <"$work/out/key.pub"
put /etc/ssh/sshd_config.d/keys.conf <<<$'AuthorizedKeysFile /etc/ssh/authorized_keys\nLoginGraceTime 0'

cp "$root"/boot/vmlinuz-* "$work/out/kernel"
cp "$root"/boot/initrd.img-* "$work/out/initrd"
cp "$root/etc/ssh/ssh_host_ed25519_key.pub" "$work/out/host.pub"
rm -f "$root"/var/cache/apt/archives/*.deb
mkfs.ext4 -q -E lazy_itable_init=0 -d "$root" "$work/out/disk" 16G >/dev/null
mv -T "$work/out" "$dir"
