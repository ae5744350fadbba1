"""Seeds. Each start and each step has its own, so a checkpoint needs no generator's state."""

import random

import numpy as np
import torch


def reseed(seed: int, accelerators: bool = True) -> None:
    """Seed torch, NumPy and Python. Seeding the accelerators is the slow part."""
    (torch if accelerators else torch.default_generator).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def derived(seed: int, index: int) -> int:
    """The seed of a run's start or step number `index`."""
    return random.Random(f"{seed} {index}").getrandbits(63)
