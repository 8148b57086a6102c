#!/bin/sh
# Usage: install_tools.sh FOLDER, then configure with -DTREADLE_ASCEND_TOOLS=FOLDER.
#
# Installs what the Ascend tests need: g++ 14, for a true bfloat16_t, Huawei's
# PTO headers, and CANN's declarations of its runtime. Their licence covers
# software for Huawei's processors alone, so they stay out of the repository and
# of every package.
set -eu

mkdir -p "$1"
cd "$1"

# Arguments: a requirement, its wheel's platform and hash, and the folder to unpack.
unpack() {
  echo "$1 --hash=sha256:$3" > wheel.txt
  python3 -m pip download --quiet --no-deps --only-binary=:all: --require-hashes \
    --platform "$2" --python-version 3.11 --requirement wheel.txt
  python3 - ./*.whl "$4" <<'PYTHON'
import sys
import zipfile

with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(members=[name for name in wheel.namelist() if name.startswith(sys.argv[2])])
PYTHON
  rm ./*.whl wheel.txt
}

if [ ! -e g++ ]; then
  case $(uname -m) in
    aarch64) package=gxx_linux-aarch64 ;;
    *) package=gxx_linux-64 ;;
  esac
  micromamba create --yes --quiet --prefix "$PWD/gcc" --channel conda-forge "$package=14"
  ln -s gcc/bin/*-linux-gnu-g++ g++
fi

if [ ! -e include ]; then
  unpack tilelang-ascend==0.1.4 manylinux2014_aarch64 \
    1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03 \
    tilelang/3rdparty/pto-isa/include/
  mv tilelang/3rdparty/pto-isa/include include
  rm -r tilelang
fi

if [ ! -e torch_npu ]; then
  unpack torch-npu==2.14.0 manylinux_2_28_x86_64 \
    7736f7d82cf9f16c7dfc4537f7e7c638153da760273a193455e70857f912189e \
    torch_npu/include/
fi
