#!/usr/bin/env bash
# Compiles every Triton kernel to SPIR-V, with no Intel GPU. docs/devices.md says what it needs.
#
# The newest triton-xpu on PyPI is 3.3, whose Python front end is too old for the kernels. So Triton 3.6 writes their
# IR, which knows no device, and Intel's back end takes it from there.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-.venv-torch2.11/bin/python}
tools=$(realpath --canonicalize-missing "${XPU_TOOLS:-.venv-xpu}")
require() { "${@:2}" &>/dev/null || { echo "$0: needs $1" >&2 && exit 1; }; }
require "PYTHON to name a Python with fusewright and Triton 3.6" \
    "$python" -c "import fusewright, triton; assert triton.__version__.startswith('3.6')"
require "g++ and Level Zero's headers (libze-dev)" g++ -E -x c++ -include level_zero/ze_api.h /dev/null

if [[ ! -x $tools/dpcpp/bin/icpx ]]; then
    require micromamba command -v micromamba
    micromamba create --quiet --yes --prefix "$tools/dpcpp" --channel conda-forge dpcpp_linux-64=2025.3.2
fi
if [[ ! -d $tools/python/triton ]]; then  # in a folder of its own, since it would overwrite the other Triton
    "$python" -m pip install --quiet --no-deps --target "$tools/python" triton-xpu==3.3.0b1
fi

rm -rf "$tools/kernels"
"$python" scripts/xpu/write_ir.py "$tools/kernels"
# Intel's back end builds a helper against SYCL, which it finds beside icpx. The helper is C++, whatever CC says.
CC=g++ CPLUS_INCLUDE_PATH=$tools/dpcpp/include LD_LIBRARY_PATH=$tools/dpcpp/lib PATH=$PATH:$tools/dpcpp/bin \
    PYTHONPATH=$tools/python TRITON_CACHE_DIR=$tools/cache "$python" scripts/xpu/compile_ir.py "$tools/kernels"
