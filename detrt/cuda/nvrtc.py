"""Compiles CUDA C with no toolkit, headers or GPU."""

from cuda.bindings import nvrtc

from detrt.cuda.driver import CudaError


def compile_cubin(source: str, capability: int) -> bytes:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"detrt.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{capability}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.rstrip(b"\0").decode()
            raise CudaError(f"NVRTC cannot compile detrt's kernels for sm_{capability}: {reason}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
