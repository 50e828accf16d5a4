"""The architectures, one to a file, and the heads that fit any speech encoder."""

from . import heads, hubert, t5

__all__ = ["heads", "hubert", "t5"]
