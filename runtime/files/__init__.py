"""How tgd writes its own files: whole or not at all, with a version, and checked when they are read."""
