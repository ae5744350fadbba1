"""What shows while a problem is being built."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from . import _report


@contextmanager
def setting_up() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a stage: beside a clock on a terminal, and else as a line."""
    with tqdm(desc="set-up", bar_format="{desc} [{elapsed}]", leave=False, disable=None) as bar:
        if bar.disable:
            yield lambda stage: _report.note(f"set-up: {stage}")
            return
        done = threading.Event()

        def tick() -> None:  # in a thread, since a stage may be one long call
            while not done.wait(0.5):
                bar.refresh()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield lambda stage: bar.set_description_str(f"set-up: {stage}")
        finally:
            done.set()
            clock.join()
