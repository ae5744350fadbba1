"""Warnings that point at the user's own line."""

import os
import warnings
from inspect import currentframe
from traceback import walk_stack

import torch

_LIBRARIES = tuple(
    folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), *torch.__path__)
)


def warn_the_user(message: str) -> None:
    """Warn at the first caller outside this package and torch, whose depth varies with hooks.

    From Python 3.12 on, `skip_file_prefixes` does this.
    """
    files = (frame.f_code.co_filename for frame, _ in walk_stack(currentframe()))
    outside = (level for level, file in enumerate(files, 1) if not file.startswith(_LIBRARIES))
    warnings.warn(message, stacklevel=next(outside, 1))
