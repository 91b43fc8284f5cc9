package registries

// Each control-plane node that has the cluster's registry keeps a copy of the others'.
const (
	// IndexPath, below a registry's /v2, answers with all its names and when each last
	// changed. No repository can have that name.
	IndexPath = "/kelp..index/manifests/all"
	// BlobsPath and a digest, below /v2, answer with a blob or a manifest of any repository.
	BlobsPath = "/kelp/blobs/"
	// ChangedHeader has, in the answer for a tag, the time of its last push or removal
	// in Unix nanoseconds.
	ChangedHeader = "Kelp-Changed"
	// DigestHeader is in the answer for a manifest, a blob or the index.
	DigestHeader = "Docker-Content-Digest"
)
