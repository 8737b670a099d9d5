"""Builds the decoder's extension with CMake and ninja. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "nanobind_DIR": nanobind.cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        self.spawn(["cmake", "-G", "Ninja", "-S", ".", "-B", self.build_temp, *defines])
        self.spawn(["cmake", "--build", self.build_temp])


setup(ext_modules=[Extension("w2v2_kernels.ctc._native", [])], cmdclass={"build_ext": BuildWithNinja})
