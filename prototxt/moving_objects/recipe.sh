#!/bin/sh
# Trains `moving-objects`: recipe.sh DATA WORK START [OPTIONS FOR train...]
#
# DATA is the folder that ../motion/data.sh fills, and START is model.safetensors of timm/efficientnet_lite0.ra_in1k.
# WORK gets moving-objects.caffemodel, the mean of with_boundaries.caffemodel and no_boundaries.caffemodel. $MOTION may
# name other weights for `motion` than the included ones. Running it again resumes.
set -eu
export MOTION_DATA=$1 MAPS="$2/maps" CAFFE_COMPAT_CACHE="${CAFFE_COMPAT_CACHE:-$1/cache}"
work=$2 start=$3
shift 3
python=${PYTHON:-python}
train() { "$python" -m caffe_compat train --resume "$@"; }
maps() { "$python" -m caffe_compat.prototxt.moving_objects.maps "$MOTION_DATA/$1" "$MAPS/$1" --split "${2-}" ${MOTION:+--weights "$MOTION"}; }

train -solver moving_objects/start -weights "$start" -o "$work/start" "$@"
maps subject_scenes
maps DAVIS320 train+heldout
train -solver moving_objects -weights "$work/start.caffemodel" -o "$work/with_boundaries" "$@"
train -solver moving_objects -weights "$work/start.caffemodel" -o "$work/no_boundaries" --stage no_boundaries "$@"
"$python" -m caffe_compat.prototxt.moving_objects.average \
  "$work/with_boundaries.caffemodel" "$work/no_boundaries.caffemodel" "$work/moving-objects.caffemodel"
