"""From a finished kernel to source."""
