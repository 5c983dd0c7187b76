"""Builds the C extensions. Everything else about the package is in pyproject.toml.

No CUDA toolkit is needed: the one kernel ships as PTX, and the driver is loaded at run time.
"""

from glob import glob

from setuptools import Extension, setup


def extension(name: str, folder: str) -> Extension:
    return Extension(
        f"mithril_ckpt.{name}",
        sorted(path for path in glob(f"{folder}/*.c") if not path.endswith("_check.c")),
        depends=glob("native/**/*.h", recursive=True),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", "-pthread"],
        extra_link_args=["-pthread", "-ldl"],
        py_limited_api=True,
    )


setup(
    ext_modules=[extension("_native", "native"), extension("_cuda", "native/cuda")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
