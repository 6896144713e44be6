#!/bin/sh
# Trains the `motion` model: recipe.sh DATA WORK START [OPTIONS FOR train...]
#
# DATA holds BSDS500, DAVIS and CamVid. WORK is a new folder, which gets the scenes and motion.caffemodel.
# START is ImageNet's ResNet-18 (model.safetensors of timm/resnet18.tv_in1k), or an earlier round's result.
# $COUNT scenes are made with $SEED; each takes about 5 MB with its cached flow.
set -eu
data=$(cd "$1" && pwd) work=$2 start=$3
shift 3
run="${PYTHON:-python} -m caffe_compat"
export DAVIS="$data/DAVIS" SCENES="$work/scenes" CAFFE_COMPAT_CACHE="$work/cache"
# Keeps glibc from handing every large array back to the system, which costs the loader a third of its time.
export MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000

# The videos that train.prototxt holds out lend no pictures either.
mkdir -p "$work"
ln -s "$DAVIS" "$work/DAVIS"
{
  echo "image mask"
  grep -Ev '/(bmx-bumps|car-turn|hike|mallard-water)/' "$DAVIS/ImageSets/480p/train.txt" | sed 's|^/|DAVIS/|; s| /| DAVIS/|'
} > "$work/davis.txt"

# BSDS500 has the most varied pictures, so it is drawn from most often.
bsds="$data/BSDS500"
$run synthesize -o "$SCENES" --count "${COUNT:-1500}" --seed "${SEED:-1}" --format jpg ${JOBS:+--jobs "$JOBS"} \
  --photos "$bsds" --photos "$bsds" --photos "$bsds" --photos "$bsds" --photos "$bsds" \
  --photos "$work/davis.txt" --photos "$work/davis.txt" --photos "$data/CamVid"
$run train -solver "$(dirname "$0")/solver.prototxt" -weights "$start" -o "$work/motion" "$@"
