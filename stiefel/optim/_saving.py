"""The saved form of an optimizer: tensors and plain data, which `weights_only=True` accepts.

It is torch's layout. Each group has `format`, and its `manifold` and `constraints` are JSON text.
Distributed checkpoints drop any key outside the groups, and refuse a key that the saved groups
lack. So format 2 has the keys of format 1, and adds to each row of `constraints` a `fingerprint`.
"""

import hashlib
import json
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.internals import has_values
from .._base.precision import working
from ..constraints._layout import Constraint
from ..manifolds import Manifold, SparseSupport
from ..sparse._entries import canonical, stored_values
from ._groups import Group, added, constraints_of, names_of, without_idle

FORMAT = 2


class Restored(NamedTuple):
    groups: list[Group]
    states: dict[Tensor, dict[str, Any]]
    supports: dict[Tensor, tuple[str, str]]  # of sparse layers, whose patterns may yet be loaded


def fingerprint(param: Tensor, indices: tuple[Tensor, ...] | None) -> str | None:
    """A digest of where the values are, for a sparse tensor or a sparse layer's `indices`."""
    if param.layout != torch.strided:
        indices = (canonical(param.detach().to_sparse_coo()).indices(),)
    if indices is None or not has_values(indices[0]):
        return None
    digest = hashlib.sha256()
    for index in indices:
        digest.update(index.long().numpy(force=True).astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def _mask_fingerprint(constraint: Constraint) -> str | None:
    """A digest of the mask of a dense tensor on `SparseSupport`."""
    manifold = constraint.manifold
    mask = manifold.mask if isinstance(manifold, SparseSupport) else None
    if mask is None or not has_values(mask):
        return None
    return hashlib.sha256(mask.numpy(force=True).tobytes()).hexdigest()[:16]


def _supports(saved: Group) -> list[str | None]:
    """The `fingerprint` of each parameter of a saved group. Format 1 has none."""
    if saved["format"] == 1 or saved["constraints"] is None:
        return [None] * len(saved["params"])
    return [row[3] for row in json.loads(saved["constraints"])]


def require_support(name: str, saved: str, found: str | None) -> None:
    if found not in (saved, None):
        raise ValueError(
            f"the state of {name} was saved for another sparse pattern: load the weights that "
            "were saved with it first, or start a fresh optimizer"
        )


def _warn_of_other_mask(name: str, saved: str, found: str) -> None:
    # A dense state fits any mask, and a program that prunes may mean to carry it over.
    if saved != found:
        warnings.warn(
            f"the state of {name} was saved under another SparseSupport mask, so its moments "
            "belong to other entries: unless you are pruning or regrowing, constrain it with the "
            "mask that it had, or start a fresh optimizer",
            stacklevel=2,
        )


def describe(group: Group, supports: list[str | None]) -> Group:
    """`group` with its manifolds, and the `fingerprint` of each parameter, as text."""
    plain = dict(group)
    if group["manifold"] is not None:
        plain["manifold"] = json.dumps(_manifold(group["manifold"]))
    pairs = zip(constraints_of(group), supports, strict=True)
    marked = [(c, support or _mask_fingerprint(c)) for c, support in pairs]
    if group["constraints"] is not None or any(support for _, support in marked):
        rows = [[_manifold(c.manifold), c.blocks, c.flatten, support] for c, support in marked]
        plain["constraints"] = json.dumps(rows)
    return plain


def restore(
    saved: dict[str, Any],
    live_groups: list[Group],
    settings: set[str],
    support_of: Callable[[Tensor], str | None],
) -> Restored:
    """What `saved` holds for an optimizer with these groups. Raises unless it fits them."""
    if len(saved["param_groups"]) != len(live_groups):
        raise ValueError(
            f"the state has {len(saved['param_groups'])} parameter groups and the "
            f"optimizer {len(live_groups)}: build it as it was when saved"
        )
    found = Restored([], {}, {})
    for old, live in zip(saved["param_groups"], live_groups, strict=True):
        found.groups.append(_restore_group(old, live, settings))
        each = old["params"], live["params"], names_of(live), constraints_of(live), _supports(old)
        for key, param, name, constraint, support in zip(*each, strict=True):
            if state := saved["state"].get(key):
                found.states[param] = _restore_state(state, param, name, constraint.geometry.linear)
                if not old["capturable"]:
                    found.states[param]["step"] = int(state["step"])
                if support and param.layout != torch.strided:
                    require_support(name, support, support_of(param))
                elif support and not support_of(param) and (mask := _mask_fingerprint(constraint)):
                    _warn_of_other_mask(name, support, mask)
                elif support:
                    found.supports[param] = name, support
    return found


def _restore_group(saved: Group, live: Group, settings: set[str]) -> Group:
    """A saved group with manifolds again. They can't be rebuilt from text, so `live` has them."""
    version = saved.get("format")
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            "this state was not saved by one of stiefel's optimizers: start a fresh optimizer"
            if version is None
            else f"this state has format {version}, newer than {FORMAT}: upgrade stiefel"
        )
    if missing := sorted(settings - saved.keys()):
        raise ValueError(
            f"this state lacks {', '.join(missing)}, so another kind of optimizer saved it: "
            "load it into that kind"
        )
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"a saved group has {len(saved['params'])} parameters where the optimizer's has "
            f"{len(live['params'])}: build the optimizer as it was when saved"
        )
    if saved["constraints"] is not None:
        rows = json.loads(saved["constraints"])
    else:
        row = [json.loads(saved["manifold"]), saved["blocks"], saved["flatten"]]
        rows = [row] * len(saved["params"])
    constraints = list(map(_constraint, rows, constraints_of(live), names_of(live)))
    kept = {key: live[key] for key in ("param_names", "manifold", "blocks", "flatten")}
    # The state is relative to the gain, so it fits any.
    saved = {key: value for key, value in saved.items() if key != "gain"}
    kept |= without_idle({"gain": added(live, "gain")})
    if live["constraints"] is None and all(c == constraints[0] for c in constraints):
        shared = {"manifold": constraints[0].manifold} if constraints else {}
        return {**saved, **kept, **shared, "constraints": None}
    return {**saved, **kept, "manifold": None, "constraints": constraints}


def _restore_state(saved: dict[str, Any], param: Tensor, name: str, linear: bool) -> dict[str, Any]:
    """A copy of a parameter's state on its device. torch would cast it to the parameter's dtype."""
    shape = stored_values(param).shape
    state = dict(saved)
    for key, value in saved.items():
        if not isinstance(value, Tensor):
            continue
        dtype = working(param.dtype)
        if key == "step":
            dtype = value.dtype
        elif key.endswith("exp_avg_sq") and not linear:
            dtype = dtype.to_real()
        elif value.shape != shape:
            raise ValueError(
                f"the saved {key} of {name} has shape {tuple(value.shape)}, not {tuple(shape)}: "
                "this state belongs to other parameters"
            )
        state[key] = value.detach().to(param.device, dtype, copy=True)
    return state


def _manifold(manifold: Manifold) -> dict[str, Any]:
    options = manifold.saved_options()
    if "name" in options:
        raise ValueError(f'"name" is taken: use another key in saved_options() of {manifold!r}')
    return {"name": type(manifold).__name__, **options}


def _constraint(row: list[Any], live: Constraint, name: str) -> Constraint:
    """The live constraint with the saved options, such as the retraction."""
    options = dict(row[0])
    saved = (options.pop("name"), *row[1:3])
    current = (type(live.manifold).__name__, live.blocks, live.flatten)
    if saved != current:
        form = "{} (blocks={}, flatten={})"
        raise ValueError(
            f"{name} was saved on {form.format(*saved)} and is now on {form.format(*current)}: "
            "constrain it as before, then build the optimizer and load its state"
        )
    own = json.loads(json.dumps(live.manifold.saved_options()))
    changed = {key: value for key, value in options.items() if own.get(key) != value}
    for key in changed.keys() - live.geometry.restored_options:
        raise ValueError(
            f"{name} was saved on {saved[0]} with {key}={changed[key]!r} and is now on "
            f"{live.manifold!r}: build the manifold as before"
        )
    if not changed:
        return live
    return live._replace(manifold=type(live.manifold)(**live.manifold.saved_options() | changed))
