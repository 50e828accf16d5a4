"""Recordings in any form, as mono float32 samples at the rate that a model wants."""

from .reading import Audio, name_of, read, stated_seconds, stream
from .segment import Segment
from .windows import Windowing

__all__ = ["Audio", "Segment", "Windowing", "name_of", "read", "stated_seconds", "stream"]
