package etcdcheck

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// writeAheadLog is what a reading of etcd's log has found. The log is a row of
// files. Each starts as wal.SegmentSizeBytes of zeros, and is followed by another
// once its records have passed that size. Files of an earlier kelp are larger.
type writeAheadLog struct {
	// tail is the last file, and sealed is set if that is full.
	tail   string
	sealed bool
	// lostPadding is set if the tail was cut, and in no record. Each start of etcd
	// does that for a moment, right after the last record; bare is set for such a cut.
	lostPadding, bare bool
	// last is the index of the last entry, and snapshot the one after which etcd
	// would replay them.
	last, snapshot uint64

	crc          uint32
	entry, state []byte
	snapshots    []uint64
}

// logName is the name of a file, given its number and its first entry's index.
const logName = "%016x-%016x.wal"

func readLog(dir string) (*writeAheadLog, error) {
	names, err := fileutil.ReadDir(dir, fileutil.WithExt(".wal"))
	if err != nil {
		return nil, unreadable(dir, err)
	}
	log := &writeAheadLog{}
	var first string
	var firstIndex, next uint64
	for i, name := range names {
		var number, index uint64
		if _, err := fmt.Sscanf(name, logName, &number, &index); err != nil {
			continue // So does etcd.
		}
		if first == "" {
			first, firstIndex = name, index
		} else if number != next {
			return nil, &Damage{dir, "lacks the file that follows " + filepath.Base(log.tail)}
		}
		if err := log.readFile(filepath.Join(dir, name), i == len(names)-1); err != nil {
			return nil, err
		}
		next = number + 1
	}
	if first == "" {
		return nil, &Damage{dir, fmt.Sprintf("lacks its files, which begin with "+logName, 0, 0)}
	}
	var entry raftpb.Entry
	var state raftpb.HardState
	if err := errors.Join(proto.Unmarshal(log.entry, &entry), proto.Unmarshal(log.state, &state)); err != nil {
		return nil, unreadable(log.tail, err)
	}
	log.last = entry.GetIndex()
	hasStart := false
	for _, index := range log.snapshots {
		if index <= state.GetCommit() {
			log.snapshot, hasStart = index, firstIndex <= index
		}
	}
	if !hasStart {
		return nil, &Damage{dir, "lacks the file that precedes " + first}
	}
	return log, nil
}

func (l *writeAheadLog) readFile(path string, isTail bool) error {
	f, err := os.Open(path)
	if err != nil {
		return unreadable(path, err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return unreadable(path, err)
	} else if info.Size() == 0 {
		return &Damage{path, empty}
	}
	decoder := wal.NewDecoder(fileutil.NewFileReader(f))
	var record walpb.Record
	for err = decoder.Decode(&record); err == nil; err = decoder.Decode(&record) {
		switch record.GetType() {
		case wal.CrcType:
			// A file starts with the checksum of all before it.
			if l.crc != 0 && record.Validate(l.crc) != nil {
				return &Damage{l.tail, cutShort}
			}
			decoder.UpdateCRC(record.GetCrc())
		case wal.EntryType:
			l.entry = record.Data
		case wal.StateType:
			l.state = record.Data
		case wal.SnapshotType:
			var snapshot walpb.Snapshot
			if err := proto.Unmarshal(record.Data, &snapshot); err != nil {
				return unreadable(path, err)
			}
			l.snapshots = append(l.snapshots, snapshot.GetIndex())
		}
	}
	torn := errors.Is(err, io.ErrUnexpectedEOF)
	if !torn && !errors.Is(err, io.EOF) {
		return unreadable(path, err)
	}
	end := decoder.LastOffset()
	// etcd drops a record that a crash has torn, and the zeros after it, and keeps a copy.
	short := info.Size() < wal.SegmentSizeBytes && !fileutil.Exist(path+".broken")
	if end == 0 || torn && (short || !isTail) {
		return &Damage{path, cutShort}
	}
	l.tail, l.crc, l.sealed, l.lostPadding = path, decoder.LastCRC(), end >= wal.SegmentSizeBytes && end == info.Size(), short
	l.bare = short && end == info.Size()
	return nil
}
