"""Builds the optional C++ kernel. The metadata is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "stiefel._kernel._native",
    sources=["stiefel/_kernel/native.cpp"],
    depends=sorted(glob("stiefel/_kernel/*.inc")),
    extra_compile_args=[
        *("-std=c++17", "-O2", "-g0", "-fno-wrapv", "-ffp-contract=fast"),
        *("-fpeel-loops", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"),
    ],
    py_limited_api=True,
    optional=True,  # without a compiler the package installs, and steps run in plain torch
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
