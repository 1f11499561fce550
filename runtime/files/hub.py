"""Downloads from the Hugging Face Hub, for clients and hosts alike."""

from __future__ import annotations

from pathlib import Path


def download(repository: str, name: str, commit: str | None = None, cache: str | None = None) -> Path:
    """The file in that cache, or in the user's. The endpoint, the token and the time limits are the environment's.

    Which of many errors it raises depends on the HTTP library that huggingface_hub is built on.
    """
    import huggingface_hub as hub  # slow to import, and often not needed

    if isinstance(cached := hub.try_to_load_from_cache(repository, name, cache_dir=cache, revision=commit), str):
        return Path(cached)
    # This asks once. The download alone would keep trying a silent Hub for minutes.
    url = hub.hf_hub_url(repository, name, revision=commit)
    hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    return Path(hub.hf_hub_download(repository, name, revision=commit, cache_dir=cache))
