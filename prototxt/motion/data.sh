#!/bin/sh
# Makes what `motion` and `moving-objects` learn from: data.sh BSDS500 DAVIS PHOTOS DATA
#
# DAVIS is as videos.py takes it, and PHOTOS any folder of photos. The new folder DATA gets the videos' frames, the
# photos' subjects, twice $COUNT synthetic scenes, and 400 on plain ground. With its cached flow, a scene takes 5 MB.
set -eu
bsds=$1 davis=$2 photos=$3 data=$4
python=${PYTHON:-python}
synthesize() { "$python" -m caffe_compat synthesize --count "${COUNT:-4000}" --format jpg "$@"; }

"$python" -m caffe_compat.prototxt.motion.videos "$davis" "$data/DAVIS"
"$python" -m caffe_compat.prototxt.motion.videos "$davis" "$data/DAVIS320" --height 320
"$python" -m caffe_compat.prototxt.motion.subjects "$photos" "$data/photos"

# Each --photos is drawn from equally often.
all="$data/photos" subjects="$data/photos/subjects.txt"
synthesize -o "$data/scenes" --seed 1 --photos "$photos" --photos "$photos" --photos "$bsds" --photos "$bsds" --photos "$data/DAVIS"
synthesize -o "$data/subject_scenes" --seed 2 --subjects \
  --photos "$subjects" --photos "$subjects" --photos "$subjects" --photos "$all" --photos "$data/DAVIS"
"$python" -m caffe_compat.prototxt.motion.plain "$subjects" "$data/plain_scenes"
