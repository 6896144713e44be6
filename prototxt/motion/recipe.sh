#!/bin/sh
# Trains `motion`: recipe.sh DATA WORK START [OPTIONS FOR train...]
#
# DATA is the folder that data.sh fills. START is ImageNet's ResNet-18 (model.safetensors of timm/resnet18.tv_in1k), or
# earlier weights of `motion`. WORK gets motion.caffemodel. Running it again resumes.
set -eu
export MOTION_DATA=$1 CAFFE_COMPAT_CACHE="${CAFFE_COMPAT_CACHE:-$1/cache}"
work=$2 start=$3
shift 3
# Keeps glibc from handing every large array back to the system, which costs the loader a third of its time.
export MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000
"${PYTHON:-python}" -m caffe_compat train -solver motion --resume -weights "$start" -o "$work/motion" "$@"
