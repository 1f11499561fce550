"""The `tgd serve` process: a supervisor that admits clients, and an engine process for each of them."""
