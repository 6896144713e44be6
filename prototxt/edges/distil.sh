#!/bin/sh
# Trains a teacher, and then an `edges` model further beside it: distil.sh BSDS500 WORK START [OPTIONS FOR train...]
#
# START is the result of recipe.sh. WORK gets edges.caffemodel. It needs a GPU, or days. Running it again resumes.
set -eu
export BSDS="$1" DRAWINGS="$2/drawings"
work=$2 start=$3
shift 3
python=${PYTHON:-python}
train() { "$python" -m caffe_compat train --plugin "$(dirname "$0")/transformer.py" --resume "$@"; }

"$python" -m caffe_compat.prototxt.edges.start "$work" --teacher
train -solver edges/teacher -o "$work/teacher" \
  -weights "teacher/=$work/trunk.safetensors" -weights "teacher/=$work/transformer.safetensors" "$@"
train -solver edges/distil -o "$work/student" -weights "$start" -weights "$work/teacher.caffemodel" "$@"
"$python" -m caffe_compat export --model edges --weights "$work/student.caffemodel" --partial -o "$work/edges.caffemodel"
