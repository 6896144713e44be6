#!/bin/sh
# Teaches the `edges` model from `edges-large`, on a CPU or a GPU: recipe.sh BSDS500 WORK PHOTOS [OPTIONS FOR train...]
#
# PHOTOS is any folder of photos. WORK gets the teacher's maps, each round's files, and edges.caffemodel. Running it
# again resumes.
set -eu
export LABELLED="$2/labelled"
bsds=$1 work=$2 photos=$3
shift 3
python=${PYTHON:-python}
label() { "$python" -m caffe_compat.prototxt.edges.label "$bsds" "$LABELLED" "$photos" "$@"; }
train() { "$python" -m caffe_compat train -solver edges/distil --resume --plugin "$(dirname "$0")/thin_lines.py" "$@"; }
settle() {
  train --set '*bn.batch_norm_param.use_global_stats=true' --set '*bn?.batch_norm_param.use_global_stats=true' \
    --set 'base_lr: 0.0006 final_lr_ratio: 0.03 average_share: 0.2 random_seed: 3' "$@"
}

# This round has not seen val, which can therefore judge changes to the recipe.
[ -f "$work/learn.caffemodel" ] || {
  label --split train
  "$python" -m caffe_compat.prototxt.edges.trunk "$photos" "$work/trunk.caffemodel"
  train -weights "$work/trunk.caffemodel" -o "$work/learn" "$@"
}

label --split train+val
settle -weights "$work/learn.caffemodel" -o "$work/settle" -iterations 3000 "$@"
settle -weights "$work/settle.caffemodel" -o "$work/borders" -iterations 500 --stage borders \
  --freeze 'conv_stem' --freeze 'bn1*' --freeze 'blocks.*' --freeze 'up32*' --freeze 'up16*' --freeze 'up8*' "$@"
"$python" -m caffe_compat export --model edges --weights "$work/borders.caffemodel" --partial -o "$work/edges.caffemodel"
