#!/usr/bin/env bash
# Everything that needs a real GPU, without a network. See docs/cuda.md.
#
#     tests/gpu.sh [build] [test] [sanitize] [bench] [train]      (default: all five)
#
# Logs go to $OUT (default build/gpu). Wheels in $WHEELS (default .whl) are installed first.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu}
wheels=${WHEELS:-.whl}
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD:$PWD/build/site${PYTHONPATH:+:$PYTHONPATH}"

stage_build() {
  if compgen -G "$wheels/*.whl" >/dev/null; then
    "$python" -m pip install -q --no-index --no-deps --upgrade --target build/site "$wheels"/*.whl ||
      return
  fi
  local card='import torch; print("%d.%d" % torch.cuda.get_device_capability())'
  CHARCNN_CUDA=1 TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$("$python" -c "$card")} \
    "$python" setup.py -q build_ext --inplace && "$python" -m charcnn_ext info
}

# Only these files are collected, since others import optional packages.
stage_test() {
  grep -rlE --include='test_*.py' 'mark\.gpu|kernel_path|cuda_path|gpu_device' tests |
    xargs "$python" -m pytest -q --tb=short -m gpu
}

# Without torch's cache each tensor is an allocation of its own, so memcheck knows its bounds.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
    "${@:2}" "$python" -m pytest -q --tb=short -m gpu tests/ops \
    -k "($1) and not full_gpu and not compile"
}

# cuBLAS's half-precision products crash when racecheck is told to skip them, so the tests that have
# some go unfiltered. It then stalls on the LSTM module.
stage_sanitize() {
  local ours=(--kernel-name kns=charcnn) status=0
  local ops="many_blocks or deterministic or half_precision or each_gradient or gpu_step"
  ops+=" or random_shapes"
  sanitize "$ops or mixed_precision" --tool memcheck "${ours[@]}" || status=1
  sanitize "($ops) and not mixed_precision" --tool racecheck "${ours[@]}" || status=1
  sanitize "mixed_precision and not lstm_module" --tool racecheck || status=1
  return $status
}

stage_bench() {
  "$python" -m pytest -q --tb=short bench/test_gpu.py --benchmark-quiet \
    --benchmark-json "$out/bench.json"
}

stage_train() {
  time "$python" -m charcnn_ext.train --model char-large --recipe paper --device cuda \
    --out "$(mktemp -d)/char-large"
}

(($#)) || set -- build test sanitize bench train
for stage; do
  declare -F "stage_$stage" >/dev/null ||
    { echo "expected build, test, sanitize, bench or train, received $stage" >&2; exit 2; }
done
# Without this the tests would skip, and look as if they had passed.
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")' || exit

mkdir -p "$out"
failed=()
for stage; do
  echo "== $stage"
  "stage_$stage" 2>&1 | tee "$out/$stage.log" && continue
  failed+=("$stage")
  [[ $stage == build ]] && break
done
echo "== failed: ${failed[*]:-none}"
((${#failed[@]} == 0))
