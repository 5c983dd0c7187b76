"""Prints the pack kernel as PTX. `make ptx` runs this, with the folder of an NVRTC library."""

import ctypes
import sys
from pathlib import Path

# A driver compiles PTX for any card that is no older than this, the V100.
TARGET = b"--gpu-architecture=compute_70"
HEADING = "// Written by `make -C native ptx` from native/cuda/pack.cu. Do not edit.\n\n"
# NVRTC has no system headers.
STDINT = b"""
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef long int64_t;
"""


def strings(*texts: bytes) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*texts)


def compile_kernel(libraries: Path) -> str:
    ctypes.CDLL(str(next(libraries.glob("libnvrtc-builtins.so*"))))  # NVRTC opens it by name alone.
    nvrtc = ctypes.CDLL(str(next(libraries.glob("libnvrtc.so*"))))
    here, program = Path(__file__).parent, ctypes.c_void_p()

    def output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    source, options = (here / "pack.cu").read_bytes(), strings(TARGET, b"--std=c++17", b"-I" + bytes(here))
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, b"pack.cu", 1, strings(STDINT), strings(b"stdint.h")
    )
    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        sys.exit(output("ProgramLog"))
    ptx = output("PTX")
    return HEADING + ptx[ptx.index(".version") :]


if __name__ == "__main__":
    print(compile_kernel(Path(sys.argv[1])).rstrip())
