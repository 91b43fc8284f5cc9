package testhost

import "context"

// OfferFUSE lets the host's users open /dev/fuse, as most distributions do. The
// device's node is in the host's own mount namespace.
func (h *Host) OfferFUSE(ctx context.Context) error {
	_, err := h.Root().Run(ctx, "sh", "-ec", `mkdir /run/fuse; mount --no-mtab -t tmpfs -o mode=755 fuse /run/fuse
		mknod -m 666 /run/fuse/fuse c 10 229; mount --no-mtab --bind /run/fuse/fuse /dev/fuse`)
	return err
}

// OfferTun lets the host's users open /dev/net/tun, as most distributions do.
// The device's node is in the host's own mount namespace.
func (h *Host) OfferTun(ctx context.Context) error {
	_, err := h.Root().Run(ctx, "sh", "-ec", "mount --no-mtab -t tmpfs -o mode=755 net /dev/net; mknod -m 666 /dev/net/tun c 10 200")
	return err
}

// OfferFabric gives the host a /dev/infiniband whose files are /dev/zero in disguise:
// uverbs0 and rdma_cm for everyone, and umad0 for root. The host gets a copy of /dev
// for that, in its own mount namespace.
func (h *Host) OfferFabric(ctx context.Context) error {
	_, err := h.Root().Run(ctx, "sh", "-ec", `mkdir /run/dev; mount --no-mtab -t tmpfs -o mode=755 dev /run/dev; cd /run/dev
		cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/std* .
		for folder in pts shm; do mkdir $folder; mount --no-mtab --rbind /dev/$folder $folder; done
		mkdir infiniband; mknod -m 666 infiniband/uverbs0 c 1 5; mknod -m 666 infiniband/rdma_cm c 1 5; mknod -m 600 infiniband/umad0 c 1 5
		mount --no-mtab --rbind /run/dev /dev`)
	return err
}
