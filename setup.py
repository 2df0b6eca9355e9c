"""Runs CMake, which has the only list of sources and flags. CMAKE_ARGS passes it options.

The CUDA kernels are built if nvcc is found and can build them. CHARCNN_CUDA=0 leaves them out, and
CHARCNN_CUDA=1 makes their absence an error.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
DEFAULT_NVCC = "/usr/local/cuda/bin/nvcc"


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc", DEFAULT_NVCC
    return next(filter(None, map(shutil.which, filter(None, places))), None)


class CMakeBuild(build_ext):
    def run(self) -> None:
        package_root = ROOT if self.inplace else Path(self.build_lib).resolve()
        output = package_root / "charcnn_ext" / "_native"
        choice = os.environ.get("CHARCNN_CUDA", "")
        if choice not in ("", "0", "1"):
            sys.exit(f"CHARCNN_CUDA: expected 0 or 1, received {choice!r}")
        nvcc = None if choice == "0" else find_nvcc()
        if choice == "1" and not nvcc:
            sys.exit("CHARCNN_CUDA=1, but there is no nvcc: put it on PATH, or set CUDA_HOME")
        if nvcc:
            cards = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
            options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DCHARCNN_CUDA_ARCH_LIST={cards}"]
            # On meeting another compiler CMake would restart by itself, without our options.
            cache = Path(self.build_temp, "CMakeCache.txt")
            used = cache.exists() and re.search(r"CMAKE_CUDA_COMPILER:\w+=(.*)", cache.read_text())
            if used and used[1] != nvcc:
                options.append("--fresh")
            try:
                return self.cmake(output, "-DCHARCNN_CUDA=ON", *options)
            except subprocess.CalledProcessError:
                if choice == "1":
                    raise
        # A module left from an earlier build may no longer match the Python code.
        shutil.rmtree(output / "cuda", ignore_errors=True)
        self.cmake(output, "-DCHARCNN_CUDA=OFF")
        if nvcc:
            self.warn(f"{nvcc} could not build the CUDA kernels: GPUs will use plain PyTorch")

    def cmake(self, output: Path, *options: str) -> None:
        build = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            # pip's build tools live in a new place each time, so the cached paths cannot serve.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCHARCNN_OUTPUT={output}",
            *options,
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        extension = runpy.run_path(str(ROOT / "charcnn_ext" / "extension.py"))
        (output / extension["STAMP"]).write_text(extension["source_hash"]())


setup(
    ext_modules=[Extension("charcnn_ext._native.baseline.kernels", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
