"""checkpoint.pt: tensors and plain data, which `torch.load(weights_only=True)` reads."""

import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _folder


@dataclass
class Checkpoint:
    """All that a run needs to resume. The fields are the file's keys, beside "format"."""

    x: tuple[Tensor, ...]
    digests: dict[str, str]  # of the data files
    start: int = 0  # 0 for x0, then 1 to `restarts`
    step: int = 0  # within this start
    earlier_steps: int = 0  # of the starts before it
    state: dict[str, Any] = field(default_factory=dict)  # of the optimizer
    best: dict[str, Any] | None = None  # the best end of an earlier start
    seconds: float = 0.0
    metrics_bytes: int = 0

    def save(self, folder: Path) -> None:
        buffer = io.BytesIO()  # torch's own writer hides a full disk behind a RuntimeError
        torch.save({"format": _folder.FORMAT, **vars(self)}, buffer)
        with _folder.replacing(folder / "checkpoint.pt") as partial:
            partial.write_bytes(buffer.getbuffer())

    @classmethod
    def load(cls, folder: Path, like: tuple[Tensor, ...], digests: dict[str, str]) -> "Checkpoint":
        """The folder's checkpoint, on the device of `like`. Raises if its data or shapes differ."""
        path = folder / "checkpoint.pt"
        damaged = ValueError(
            f"{path} is damaged or is not a checkpoint: restore it, or delete it to start again"
        )
        with path.open("rb") as file:
            try:
                if zipfile.ZipFile(file).testzip():  # torch doesn't check the sums that it writes
                    raise damaged
                file.seek(0)
                record = torch.load(file, map_location=like[0].device, weights_only=True)
            except Exception:
                raise damaged from None
        if not isinstance(record, dict) or "format" not in record:
            raise damaged
        _folder.require_format(record, path)
        try:
            checkpoint = cls(**{key: value for key, value in record.items() if key != "format"})
        except TypeError:
            raise damaged from None
        for key, digest in checkpoint.digests.items():
            if digests.get(key) != digest:
                raise ValueError(
                    f"the file of problem.{key} has changed since {folder} was saved: "
                    "restore it, or start a new run"
                )
        if [(x.shape, x.dtype) for x in checkpoint.x] != [(x.shape, x.dtype) for x in like]:
            raise ValueError(f"{path} holds a point of another shape or dtype: start a new run")
        return checkpoint
