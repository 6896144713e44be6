#!/bin/sh
# Trains the `two-stream` model: recipe.sh SCENES DAVIS START WORK [OPTIONS FOR train...]
#
# SCENES is from `caffe-compat synthesize`, and DAVIS from `python -m caffe_compat.prototxt.motion.videos`.
# START is from `python -m caffe_compat.prototxt.two_stream.start`. WORK gets two-stream.caffemodel.
set -eu
SCENES=$(cd "$1" && pwd) DAVIS=$(cd "$2" && pwd) start=$3 work=$4
shift 4
export SCENES DAVIS
# Keeps glibc from handing every large array back to the system, which costs the loader a third of its time.
export MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000
exec "${PYTHON:-python}" -m caffe_compat train -solver "$(dirname "$0")/solver.prototxt" -weights "$start" \
  -o "$work/two-stream" "$@"
