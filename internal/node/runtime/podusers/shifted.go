package podusers

import (
	"path/filepath"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/sparefile"
	"kelp/internal/sys/subpath"
)

// claimRecords is the lasting folder of the node's claims.
const claimRecords = nodefs.ShiftedVolumes

// ShiftedVolumes returns the volumes whose files have the IDs of a pod's block,
// by their paths.
func ShiftedVolumes() (map[string]idblock.Block, error) {
	records, err := holdings(claimRecords, anyFamily)
	shifted := map[string]idblock.Block{}
	for _, r := range records {
		shifted[r.Path] = r.Block
	}
	return shifted, err
}

// BlockOfVolume returns the pod's block, if one of its own volumes is shifted.
func BlockOfVolume(podDir, volumeDir string) (b idblock.Block, shifted bool) {
	err := sparefile.Read(filepath.Join(podDir, lastBlock), &b)
	return b, err == nil && owners.Shifted(volumeDir, b)
}

// StoredGroup returns the number that the files of the volume at path have for a
// pod's group, which differs while they are shifted.
func StoredGroup(path string, gid uint32) (uint32, error) {
	records, err := holdings(claimRecords, anyFamily)
	if err != nil {
		return 0, err
	}
	path, _ = filepath.EvalSymlinks(path) // The kubelet reports one that is missing.
	for file, r := range records {
		// A path outside /var has another name in the node's data.
		if (!subpath.Within(path, r.Path) && !subpath.Within(nodefs.Kept+path, r.Path)) || !owners.Shifted(path, r.Block) {
			continue
		}
		stored, mapped := r.Block.GIDs().ToNode(gid)
		if mapped || gid-r.Block.GID >= r.Block.Size {
			return stored, nil
		}
		// The group would pass for a shifted one, so the files get their plain owners
		// now. The kubelet changes none of a volume that another pod has.
		if inUse, err := mountedInAPod(r.Path); inUse || err != nil {
			return gid, err
		} else if err := owners.Unshift(r.Path, r.Block); err != nil {
			return 0, err
		}
		return gid, sparefile.Remove(file)
	}
	return gid, nil
}

func mountedInAPod(path string) (bool, error) {
	table, err := mount.ReadTable()
	if err != nil {
		return false, err
	}
	at, err := table.Locate(path)
	for _, m := range table {
		if mount.Shown(m).Within(at) && subpath.Within(m.Mountpoint, nodefs.KubeletRoot+"/pods") {
			return true, err
		}
	}
	return false, err
}
