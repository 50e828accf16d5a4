"""Recordings in any form, as mono float32 samples at the rate that a model wants."""

from .reading import Audio, name_of, read, stated_seconds, stream
from .segment import Segment

__all__ = ["Audio", "Segment", "name_of", "read", "stated_seconds", "stream"]
