"""From the files that users have to batches: `sources` gives rows, `corpus` keeps examples, `batches` orders them."""
