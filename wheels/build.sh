#!/bin/bash
# Usage: wheels/build.sh [PYTHON_VERSION]...
#
# Builds manylinux_2_28 wheels for this machine's architecture into dist/, by default for
# Python 3.10, 3.11 and 3.12. The wheel for 3.12 also serves every later Python.
#
# It needs micromamba, and nvcc for the CUDA back end. CMAKE_ARGS and CUDAARCHS work as they do
# for pip. WHEEL_DIR replaces dist/. The tools and the objects stay in build/wheels/.
set -euo pipefail

fail() {
  echo "$0: $1" >&2
  exit 2
}

versions=("$@")
[ $# -gt 0 ] || versions=(3.10 3.11 3.12)
for version in "${versions[@]}"; do
  [[ $version =~ ^3\.1[012]$ ]] ||
    fail "got '$version'; expected 3.10, 3.11 or 3.12, whose wheel serves later Pythons too"
done
machine=$(uname -m)
case $machine in
  x86_64) platform=linux-64 ;;
  aarch64) platform=linux-aarch64 ;;
  *) fail "this machine is $machine; expected x86_64 or aarch64" ;;
esac
command -v micromamba > /dev/null || fail "micromamba is not on the PATH"

root=$(realpath "$(dirname "$0")/..")
work=$root/build/wheels
output=${WHEEL_DIR:-$root/dist}
tools=$work/tools

# Arguments: a folder, and the packages that it must hold.
provide() {
  [ "$(cat "$1/packages" 2> /dev/null)" != "${*:2}" ] || return 0
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}"
  echo "${*:2}" > "$1/packages"
}

# These would bring this machine's headers, libraries or instructions into the wheel.
unset CFLAGS CXXFLAGS CPPFLAGS CUDAFLAGS LDFLAGS CPATH LIBRARY_PATH LD_RUN_PATH PYTHONPATH

provide "$tools" "gxx_impl_$platform=12" "sysroot_$platform=2.28" 'onednn=3.*=omp*' python=3.12 pip
"$tools/bin/python" -m pip install --quiet abi3audit auditwheel cmake ninja patchelf
# conda-forge's compiler would add its own folder to every run path.
sed -i 's/%{!static:-rpath [^}]*}//' "$tools"/lib/gcc/*/*/specs
export PATH=$tools/bin:$PATH CMAKE_GENERATOR=Ninja
export CC=$tools/bin/$machine-conda-linux-gnu-gcc CXX=$tools/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX

python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
  < "$root/pyproject.toml" > "$work/requirements.txt"

# The Pythons share a build folder, so only the binding is compiled for each. They also share the
# folder of scikit-build-core, which starts afresh when it is moved.
for version in "${versions[@]}"; do
  provide "$work/python-$version" "python=$version" pip
  pip=("$work/python-$version/bin/python" -m pip)
  # Without its cache CMake forgets the last run's options and Python, and keeps the objects.
  rm -rf "$work/build/CMakeCache.txt" "$work/requirements" "$work/unaudited"
  "${pip[@]}" install --quiet --target "$work/requirements" --requirement "$work/requirements.txt"
  PYTHONPATH=$work/requirements "${pip[@]}" wheel --verbose --no-build-isolation --no-deps \
    --wheel-dir "$work/unaudited" --config-settings=build-dir="$work/build" \
    --config-settings=cmake.define.CMAKE_SYSROOT="$("$CXX" -print-sysroot)" \
    --config-settings=cmake.define.CMAKE_PROJECT_treadle_INCLUDE="$root/wheels/Portable.cmake" \
    --config-settings=cmake.define.TREADLE_WHEEL_TOOLS="$tools" \
    --config-settings=cmake.define.WITH_ASCEND=OFF "$root"
  [ "$version" != 3.12 ] || abi3audit --strict --summary "$work"/unaudited/*.whl
  # It gives the wheel its tag, and refuses if a symbol is too new for that.
  auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$output" \
    "$work"/unaudited/*.whl
done
