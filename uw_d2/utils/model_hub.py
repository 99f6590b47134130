"""Files of Hugging Face repositories, without any request once they are cached."""

from pathlib import Path

from uw_d2.utils.logger import log_info

_MAX_TIMEOUT = 600
"""In seconds."""


def fetch_hub_file(repository: str, file_name: str) -> Path:
    """Return the cached ``file_name`` of ``repository``, and download it if it is not cached.

    The hub's client would check a cached file for a newer revision, which blocks for minutes on a
    stalled connection.

    Raises:
        OSError: The download failed.
    """
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, file_name), str):
            return Path(cached)
        log_info(f"Downloading {file_name} of {repository} from Hugging Face.")
        # One request first, since the download retries a stalled connection for minutes.
        url = hub.hf_hub_url(repository, file_name)
        hub.get_hf_file_metadata(url, timeout=min(hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT))
        return Path(hub.hf_hub_download(repository, file_name))
    except Exception as error:  # The client's errors have no common base class.
        raise OSError(str(error).strip() or type(error).__name__) from None
