"""Text in and out: manifests, normalisation, error rates and subtitles."""
