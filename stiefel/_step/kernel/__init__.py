"""The back ends that run C++ on the CPU."""

from ..._cpp._library import describe
from .blocked import Blocked
from .compiled import Compiled

__all__ = ["Blocked", "Compiled", "describe"]
