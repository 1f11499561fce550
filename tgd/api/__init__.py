"""OpenAI's HTTP protocol in front of a `Service`. `tgd api` runs it."""
