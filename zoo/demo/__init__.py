"""The web page of `zoo demo`. It needs the extra `demo`."""
