#!/bin/sh
# Makes sample.sif in the current folder, with mksquashfs and Apptainer.
set -eu
umask 022
work=$(mktemp -d)
(
	cd "$work" && mkdir -p root/.singularity.d/env root/data root/tmp && cd root
	echo 'export GREETING="hello world"' >.singularity.d/env/90-environment.sh
	printf '#!/bin/sh\necho "$GREETING" "$@"\n' >.singularity.d/runscript
	chmod 755 .singularity.d/runscript && chmod 1777 tmp && cd data
	echo hello >a && chmod 2750 a && ln a b && ln -s a link && mkfifo fifo
	truncate -s 300000 sparse && echo end >>sparse
)
mksquashfs "$work/root" "$work/squashfs" -all-root -no-xattrs -quiet -no-progress
rm -f sample.sif
apptainer sif new sample.sif
apptainer sif add --datatype 4 --parttype 2 --partfs 1 --partarch 2 sample.sif "$work/squashfs"
chmod 644 sample.sif
rm -r "$work"
