"""The architectures, one to a file, and the heads that fit any speech encoder."""

from . import heads, hubert

__all__ = ["heads", "hubert"]
