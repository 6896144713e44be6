#!/bin/sh
# Trains the `edges` model on a CPU or a GPU: recipe.sh BSDS500 WORK [OPTIONS FOR train...]
#
# WORK gets the ImageNet weights, each round's files, and edges.caffemodel. Running it again resumes.
set -eu
export BSDS="$1"
work=$2
shift 2
python=${PYTHON:-python}
train="$python -m caffe_compat train -solver edges --resume"

$python -m caffe_compat.prototxt.edges.start "$work"

# A short round without val, which can then judge changes to the recipe.
$train -weights "$work/trunk.safetensors" -o "$work/first" -iterations 600 --set statistics_iter=30 \
  --set 'bsds.scene_data_param.split="train"' "$@"

$train -weights "$work/first.caffemodel" -o "$work/second" -iterations 4000 \
  --set bsds.augment_param.rotate=20 --set bsds.augment_param.quarter_turns=true "$@"

# Larger and more upright crops, nearer to what the model will be shown.
$train -weights "$work/second.caffemodel" -o "$work/edges" -iterations 2200 \
  --set 'base_lr: 0.0012 random_seed: 2 average_share: 0.3' \
  --set bsds.augment_param.crop_size=320 --set bsds.augment_param.rotate=15 \
  --set bsds.augment_param.scale.min=0.75 --set bsds.augment_param.scale.max=1.5 "$@"
