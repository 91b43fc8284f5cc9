package config

// Storage configures the volumes that kelp makes for claims.
type Storage struct {
	// SharedFolder is an existing folder on a file system that all the cluster's hosts
	// share. With it, the cluster has the StorageClass `shared`, and ReadWriteMany
	// claims work across nodes. The volumes are in its subfolder kelp-volumes, and the
	// node sees nothing else of it.
	SharedFolder string `json:"sharedFolder,omitempty"`
}
