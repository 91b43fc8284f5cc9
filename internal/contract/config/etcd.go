package config

import "cmp"

// Etcd configures the database that holds the cluster's objects.
type Etcd struct {
	// QuotaMiB is how many MiB the database may hold, from 16 to 8192. The default is
	// 2048. Give every control-plane node the same value.
	QuotaMiB uint16 `json:"quotaMiB,omitempty"`
}

// The largest quota is the largest that etcd advises.
const minQuotaMiB, defaultQuotaMiB, maxQuotaMiB = 16, 2048, 8192

// QuotaBytes is the quota in force.
func (e Etcd) QuotaBytes() int64 { return int64(cmp.Or(e.QuotaMiB, defaultQuotaMiB)) << 20 }

func (e Etcd) validate() error {
	if e.QuotaMiB != 0 && (e.QuotaMiB < minQuotaMiB || e.QuotaMiB > maxQuotaMiB) {
		return fieldErrorf("etcd.quotaMiB", "%d is not from %d to %d", e.QuotaMiB, minQuotaMiB, maxQuotaMiB)
	}
	return nil
}
