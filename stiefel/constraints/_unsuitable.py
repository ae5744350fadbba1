"""The optimizers that `enforce` can't make keep a constraint, and what to do instead."""

import re
from functools import cache

# By the name of a class or of one of its parents.
_REASONS = {
    r"LBFGS": "evaluates the loss along lines that leave the manifold. Use stiefel.minimize, or "
    "call stiefel.project_(model) after each step",
    r"\w*SAM": "evaluates the loss off the manifold. Use its base optimizer",
    r"\w*ScheduleFree\w*": "swaps in an average of its own, which is off the manifold. Use AdamW",
    r"Lookahead": "moves the weights towards an average of its own. Use AdamW, or call "
    "stiefel.project_(model) after each step",
    r"(?i:(ada)?lomo)|LayerWiseDummyOptimizer": "steps during backward. Use AdamW",
    r"AdaHessian|SophiaH": "differentiates the gradients that it is given. Use AdamW",
    r"ZeroRedundancyOptimizer": "leaves each weight's step to one rank. Use fully_shard and AdamW",
    r"\w*DeepSpeed\w*|DummyOptim": "is made for DeepSpeed's engine, which under ZeRO or in half "
    "precision steps its own copies of the weights. Train with DDP or fully_shard, and AdamW",
}


def refusal(optimizer: object) -> str | None:
    """Why the optimizer can't keep a constraint, or None if its class says nothing of that."""
    kind: type = type(optimizer)
    return _refusal(kind)


@cache  # the guard asks at each step that doesn't keep a weight
def _refusal(kind: type) -> str | None:
    for pattern, reason in _REASONS.items():
        if any(re.fullmatch(pattern, cls.__name__) for cls in kind.__mro__):
            return f"{kind.__name__} can't keep a constraint, since it {reason}"
    return None
