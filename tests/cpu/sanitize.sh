#!/bin/sh
# The thread pool under ThreadSanitizer, then these tests under AddressSanitizer and UBSan.
# Needs Linux, GCC, CMake, and nanobind in the Python given: tests/cpu/sanitize.sh .venv/bin/python
set -eu
python=$("${1:-python}" -c 'import sys; print(sys.executable)')
build=build/sanitize
mkdir -p $build

g++ -std=c++20 -O1 -g -fsanitize=thread -Icsrc -o $build/thread_pool_test \
  tests/cpu/thread_pool_test.cc csrc/runtime/thread_pool.cc
setarch -R $build/thread_pool_test  # GCC's runtime cannot cope with widely randomized addresses

cmake -S . -B $build -DCMAKE_CXX_COMPILER=g++ -DPython_EXECUTABLE="$python" \
  -DHPU_RUNNER_SANITIZE=address,undefined
cmake --build $build --parallel "$(nproc)"

# Python itself is not instrumented, so the runtime has to come first. It also never frees it all,
# and Paddle frees with the wrong operator.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 \
  setarch -R "$python" - $build/_native*.so <<'PYTHON'
import importlib.util, sys, pytest

spec = importlib.util.spec_from_file_location("hpu_runner.ops.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
sys.exit(pytest.main(["-q", "--capture=sys", "tests/cpu", "-k", "not resident"]))
PYTHON
