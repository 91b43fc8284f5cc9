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
