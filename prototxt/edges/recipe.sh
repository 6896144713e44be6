#!/bin/sh
# Trains the `edges` model on a CPU or a GPU: recipe.sh BSDS500 WORK [OPTIONS FOR train...]
#
# WORK gets the ImageNet weights, each round's files, and edges.caffemodel. Running it again resumes.
set -eu
export BSDS="$1" DRAWINGS="$2/drawings"
work=$2
shift 2
python=${PYTHON:-python}
data=bsds.scene_data_param augment=bsds.augment_param
train() { "$python" -m caffe_compat train -solver edges --resume "$@"; }
on_photos() { train --set $data.mix= "$@"; }
on_one_size() { on_photos --set $data.crop_sizes= "$@"; }
on_small_crops() { on_one_size --set $augment.crop_size=224 --set $augment.scale.min=0.65 --set $augment.scale.max=1.4 "$@"; }

"$python" -m caffe_compat.prototxt.edges.start "$work"

# A short round without val, which can then judge changes to the recipe.
on_small_crops -weights "$work/trunk.safetensors" -o "$work/first" -iterations 600 --set statistics_iter=30 \
  --set $data.split='"train"' --set $augment.rotate=180 "$@"
on_small_crops -weights "$work/first.caffemodel" -o "$work/second" -iterations 4000 \
  --set $augment.rotate=20 --set $augment.quarter_turns=true "$@"

# Larger and more upright crops, nearer to what the model will be shown.
on_one_size -weights "$work/second.caffemodel" -o "$work/third" -iterations 2200 \
  --set 'base_lr: 0.0012 random_seed: 2 average_share: 0.3' --set $augment.rotate=15 "$@"

# Crops of many sizes, and then drawings too, teach it that a picture's border is no boundary.
on_photos -weights "$work/third.caffemodel" -o "$work/fourth" -iterations 500 --set 'base_lr: 0.00025 iter_size: 6' \
  --set $data.batch_size=1 --set $augment.rotate=15 --set '*.batch_norm_param.use_global_stats=true' "$@"
train -weights "$work/fourth.caffemodel" -o "$work/fifth" -iterations 2500 --set 'base_lr: 0.0008 random_seed: 4' "$@"

"$python" -m caffe_compat export --model edges --weights "$work/fifth.caffemodel" --partial -o "$work/edges.caffemodel"
