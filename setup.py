"""Builds the optional C++ kernel. The metadata is in setup.cfg."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none

kernel = Extension(
    "stiefel._kernel._native",
    sources=["stiefel/_kernel/native.cpp"],
    depends=sorted(glob("stiefel/_kernel/*.inc")),
    extra_compile_args=[
        *("-std=c++17", "-O2", "-g0", "-fno-wrapv", "-ffp-contract=fast"),
        *("-fpeel-loops", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"),
    ],
    py_limited_api=stable_abi,
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable_abi else [],
    optional=True,  # without a compiler the package installs, and steps run in plain torch
)

options = {"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {}
setup(ext_modules=[kernel], options=options)
