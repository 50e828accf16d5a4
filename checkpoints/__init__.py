"""The catalog of known models. Installed as `zoo_checkpoints`."""
