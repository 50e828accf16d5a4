"""The sample clips, installed as `zoo_samples` for the demo."""
