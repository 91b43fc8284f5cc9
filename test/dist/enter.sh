# Turns this mount namespace into a bare Debian, lets its root run $4, and then
# runs $5 as a new user. Nothing of the machine is left but /proc, /sys and /dev.
# Usage: enter.sh ROOT HOME UID SETUP SCRIPT
mkdir /run/upper /run/work /run/root
mount -t overlay -o "lowerdir=$1,upperdir=/run/upper,workdir=/run/work" debian /run/root
cd /run/root
for name in proc sys dev; do mount --rbind "/$name" "$name"; done
mkdir home/ann old
mount --bind "$2" home/ann
cp /etc/resolv.conf etc/
pivot_root . old
umount --lazy /old
hash -r

useradd --no-log-init --uid "$3" --home-dir /home/ann ann 2>/dev/null
cd /home/ann
sh -ec "$4"
exec setpriv --reuid ann --regid ann --clear-groups --reset-env bash -euo pipefail -c "$5"
