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
train() { "$python" -m caffe_compat train -solver edges/distil --resume --plugin "$(dirname "$0")/thin_lines.py" "$@"; }

"$python" -m caffe_compat.prototxt.edges.label "$bsds" "$LABELLED" "$photos"
train -weights "$start" -o "$work/learn" -iterations 20000 --set 'base_lr: 0.0006 final_lr_ratio: 0.4 random_seed: 2' "$@"
train -weights "$work/learn.caffemodel" -o "$work/settle" "$@"
train -weights "$work/settle.caffemodel" -o "$work/borders" -iterations 500 --stage borders --set 'base_lr: 0.0005' \
  --freeze 'conv_stem' --freeze 'bn1*' --freeze 'blocks.*' --freeze 'up32*' --freeze 'up16*' --freeze 'up8*' "$@"
"$python" -m caffe_compat export --model edges --weights "$work/borders.caffemodel" --partial -o "$work/edges.caffemodel"
