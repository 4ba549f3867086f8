#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout and with no network.
#
#     benchmarks/gpu.sh [--rehearse] [PART...] [-- OPTIONS OF benchmarks.peers]
#
# By default all parts run, in this order. Each ends within PART_SECONDS, 570 unless you set it.
#
#     fp16        both models and our kernels beside their peers, in FP16
#     tests       the tests marked gpu
#     sanitizers  the kernels under compute-sanitizer
#     compiled    FP16 again, with torch.compile among the peers
#     fp32        both models and our kernels in FP32
#
# It needs PyTorch, torchvision, transformers, ONNX Runtime, OpenCV, cuda-bindings, pytest and hypothesis. With
# TensorRT it also runs the self-test, and with onnxsim and av beside that, real engines of both models.
# --rehearse takes the same steps on the emulated GPU, where the times mean nothing.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
part_seconds=${PART_SECONDS:-570}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1} DETRT_CACHE=${DETRT_CACHE:-$PWD/build/cache}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the tests need none, and an image's own may not load

rehearse=
parts=()
while [ $# -gt 0 ]; do
    argument=$1
    shift
    case $argument in
    --rehearse) rehearse=--rehearse ;;
    fp16 | tests | sanitizers | compiled | fp32) parts+=("$argument") ;;
    --) break ;;
    *) echo "There is no part $argument. Choose among fp16, tests, sanitizers, compiled and fp32." >&2 && exit 2 ;;
    esac
done
[ ${#parts[@]} -gt 0 ] || parts=(fp16 tests sanitizers compiled fp32)
peers=("$python" -m benchmarks.peers $rehearse "$@")
selection=(-m gpu)
[ "$rehearse" ] && selection=(-k emulated) # the same tests, with the other driver
pytest=("$python" -m pytest -v -p no:cacheprovider "${selection[@]}")
failed=()

# step STEPS_LEFT COMMAND...: runs it within an equal share of the time that the part has left.
step() {
    local seconds=$(((deadline - SECONDS) / $1))
    shift
    echo "== $part, at most $seconds s: $*"
    timeout --kill-after 5 "$((seconds > 0 ? seconds : 1))" "$@"
    local status=$?
    [ $status = 124 ] && echo "== timed out"
    [ $status = 0 ] || failed+=("$*")
}

has() { [ -z "$rehearse" ] && "$python" -c "$1" 2>/dev/null; }

benchmark() {
    step 2 "${peers[@]}" --only faster_rcnn "$@"
    step 1 "${peers[@]}" --only detr "$@"
}

tests() {
    step 2 "${pytest[@]}" tests/cuda/test_{kernels,driver}.py tests/runtime/test_torch_executor.py
    if has 'from detrt.engines.library import load_library; load_library()'; then
        step 2 "$python" -m detrt doctor --selftest
        has 'import av, onnxsim' && step 1 "${pytest[@]}" tests/cli/test_gpu_machine.py
    fi
}

sanitizers() {
    if [ "$rehearse" ]; then
        echo "== compute-sanitizer needs a real GPU. The tests run the kernels under ASan instead."
        return
    fi
    local left=4 tool
    for tool in memcheck racecheck synccheck initcheck; do
        # cuda-bindings looks up functions that the driver may lack, and each would count as an error.
        step $((left--)) compute-sanitizer --tool "$tool" --report-api-errors=no --error-exitcode 1 \
            "${pytest[@]}" tests/cuda/test_kernels.py
    done
}

if [ -z "$rehearse" ]; then
    "$python" -c 'from detrt.cuda.machine import open_driver; print(open_driver().device)' || exit 1
fi
for part in "${parts[@]}"; do
    deadline=$((SECONDS + part_seconds))
    case $part in
    fp16 | fp32) benchmark --precision "$part" ;;
    compiled) benchmark --precision fp16 --compile ;;
    *) "$part" ;;
    esac
done
for command in "${failed[@]}"; do echo "== failed: $command"; done
[ ${#failed[@]} = 0 ]
