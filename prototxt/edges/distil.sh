#!/bin/sh
# Teaches an `edges` model from `edges-large`: distil.sh BSDS500 WORK START PHOTOS [OPTIONS FOR train...]
#
# START is the result of recipe.sh, and PHOTOS any folder of photos. WORK gets the teacher's maps, each round's files, and
# edges.caffemodel. Running it again resumes.
set -eu
export LABELLED="$2/labelled"
bsds=$1 work=$2 start=$3 photos=$4
shift 4
python=${PYTHON:-python}
train() { "$python" -m caffe_compat train -solver edges/distil --resume "$@"; }

"$python" -m caffe_compat.prototxt.edges.label "$bsds" "$LABELLED" "$photos"
train -weights "$start" -o "$work/soft" "$@"
train -weights "$work/soft.caffemodel" -o "$work/thin" -iterations 6500 \
  --set 'base_lr: 0.0006 final_lr_ratio: 0 random_seed: 2' --stage thin --plugin "$(dirname "$0")/ridge_loss.py" "$@"
"$python" -m caffe_compat export --model edges --weights "$work/thin.caffemodel" --partial -o "$work/edges.caffemodel"
