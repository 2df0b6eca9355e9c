"""Runs CMake, which has the only list of sources and flags. CMAKE_ARGS passes it options."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        package_root = ROOT if self.inplace else Path(self.build_lib).resolve()
        build = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
            # pip's build tools live in a new place each time, so the cached paths cannot serve.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DCHARCNN_OUTPUT={package_root / 'charcnn_ext' / '_native'}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", build], check=True)


setup(
    ext_modules=[Extension("charcnn_ext._native.baseline.kernels", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
