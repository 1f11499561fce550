"""An engine's rules, with no I/O: messages and completions go in, and actions come out."""
