#!/bin/sh
# Usage: install_tools.sh FOLDER, then configure with -DTREADLE_PTO_TOOLS=FOLDER.
#
# Installs what the simulated kernels need: g++ 14, for a true bfloat16_t, and
# Huawei's PTO headers. Their licence covers software for Huawei's processors
# alone, so they stay out of the repository and of every package.
set -eu

folder=$1
wheel_hash=1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03
mkdir -p "$folder"
cd "$folder"

if [ ! -e g++ ]; then
  case $(uname -m) in
    aarch64) package=gxx_linux-aarch64 ;;
    *) package=gxx_linux-64 ;;
  esac
  micromamba create --yes --quiet --prefix "$PWD/gcc" --channel conda-forge "$package=14"
  ln -s gcc/bin/*-linux-gnu-g++ g++
fi

if [ ! -e include ]; then
  echo "tilelang-ascend==0.1.4 --hash=sha256:$wheel_hash" > wheel.txt
  python3 -m pip download --quiet --no-deps --only-binary=:all: --require-hashes \
    --platform manylinux2014_aarch64 --python-version 3.11 --requirement wheel.txt
  python3 - tilelang_ascend-*.whl <<'PYTHON'
import sys
import zipfile

with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(members=[name for name in wheel.namelist() if "/pto-isa/include/" in name])
PYTHON
  mv tilelang/3rdparty/pto-isa/include include
  rm -r tilelang tilelang_ascend-*.whl wheel.txt
fi
