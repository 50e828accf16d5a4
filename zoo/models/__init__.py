"""The architectures, one to a file, and the heads that fit any speech encoder."""

from . import conformer, heads, hubert, mu2slam, t5, transformer, whisper

__all__ = ["conformer", "heads", "hubert", "mu2slam", "t5", "transformer", "whisper"]
