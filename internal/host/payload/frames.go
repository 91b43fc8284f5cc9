package payload

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A file is compressed in frames of frameSize bytes, so that all cores can unpack it.
// Each frame has a checksum. Before it stands its compressed length, in a frame of
// the kind that other readers of zstd skip.
const frameSize = 4 << 20

// writeSize is small because the kernel caches a file in pieces as large as the writes,
// and a program that touches a piece then has all of it in its resident memory.
const writeSize = 64 << 10

// lengthPrefix begins a skippable frame of four bytes.
var lengthPrefix = []byte{0x50, 0x2a, 0x4d, 0x18, 4, 0, 0, 0}

// workers is how many frames are unpacked at a time.
func workers() int { return min(runtime.GOMAXPROCS(0), 8) }

func compress(encoder *zstd.Encoder, content []byte) []byte {
	frames := slices.Collect(slices.Chunk(content, frameSize))
	var work sync.WaitGroup
	for i, plain := range frames {
		work.Go(func() {
			frame := encoder.EncodeAll(plain, nil)
			frames[i] = slices.Concat(lengthPrefix, binary.LittleEndian.AppendUint32(nil, uint32(len(frame))), frame)
		})
	}
	work.Wait()
	return slices.Concat(frames...)
}

// A decompressor unpacks the frames of any number of files, a few at a time.
type decompressor struct {
	decoder *zstd.Decoder
	// idle holds the buffers that are not in use.
	idle chan *buffers
}

type buffers struct{ frame, plain []byte }

func newDecompressor() (*decompressor, error) {
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(workers()), zstd.WithDecoderMaxMemory(2*frameSize), zstd.WithDecoderLowmem(false))
	// One more than can decode, since a write may have to wait.
	d := &decompressor{decoder: decoder, idle: make(chan *buffers, workers()+1)}
	for range cap(d.idle) {
		d.idle <- new(buffers)
	}
	return d, err
}

var errBadFrame = errors.New("a frame has the wrong length")

// copy fills out with the size bytes that in holds. An error of the disk is a *fs.PathError.
func (d *decompressor) copy(ctx context.Context, out *os.File, in io.Reader, size int64) error {
	work, working := errgroup.WithContext(ctx)
	for offset := int64(0); offset < size && working.Err() == nil; offset += frameSize {
		b := <-d.idle
		err := b.read(in)
		work.Go(func() error {
			defer func() { d.idle <- b }()
			if err != nil {
				return err
			}
			return d.write(out, b, offset, min(frameSize, size-offset))
		})
	}
	if err := work.Wait(); err != nil {
		return err
	}
	return context.Cause(ctx)
}

func (b *buffers) read(in io.Reader) error {
	var header [12]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return err
	}
	length := int(binary.LittleEndian.Uint32(header[len(lengthPrefix):]))
	if !bytes.HasPrefix(header[:], lengthPrefix) || length > 2*frameSize {
		return errBadFrame
	}
	b.frame = slices.Grow(b.frame[:0], length)[:length]
	_, err := io.ReadFull(in, b.frame)
	return err
}

func (d *decompressor) write(out *os.File, b *buffers, offset, size int64) (err error) {
	// The decoder is faster with some room after the end.
	if b.plain, err = d.decoder.DecodeAll(b.frame, slices.Grow(b.plain[:0], frameSize+64)); err != nil {
		return err
	} else if int64(len(b.plain)) != size {
		return errBadFrame
	}
	at := io.NewOffsetWriter(out, offset)
	for piece := range slices.Chunk(b.plain, writeSize) {
		if _, err := at.Write(piece); err != nil {
			return err
		}
	}
	// This only starts the disk early, so that the file's sync has little to wait for.
	_ = unix.SyncFileRange(int(out.Fd()), offset, size, unix.SYNC_FILE_RANGE_WRITE)
	return nil
}
