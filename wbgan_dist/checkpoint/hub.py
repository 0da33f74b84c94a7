"""Download the files of an export that is published at hf://USER/NAME[@REVISION]."""

import re
from pathlib import Path

from wbgan_dist.system.errors import UserError
from wbgan_dist.system.files import FILESYSTEM_ERRNOS

MODEL_URL_PATTERN = re.compile(r"hf://(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>\S+?))?/?")


def is_hub_model(source: str) -> bool:
    """Whether `source` is an hf:// URL, other than that of a data set or a bucket."""
    return source.startswith("hf://") and not source.startswith(("hf://datasets/", "hf://buckets/"))


def download_hub_file(url: str, filename: str, commit: str | None = None) -> Path:
    """Return the file's path in the Hub cache. Its directory is named after the commit that it belongs to."""
    from huggingface_hub import errors, hf_hub_download

    if not (match := MODEL_URL_PATTERN.fullmatch(url)):
        raise UserError(f"A Hub model must be given as hf://USER/NAME or hf://USER/NAME@REVISION, got {url}.")
    try:
        return Path(hf_hub_download(match["repository"], filename, revision=commit or match["revision"]))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "the repository was not found. Check the name, and set HF_TOKEN if it is private or gated."
    except errors.RevisionNotFoundError:
        reason = "the revision was not found. Give a branch, a tag or a commit."
    except errors.RemoteEntryNotFoundError:
        reason = "the repository has no such file. It must hold the files that `wbgan export` writes."
    except Exception as error:  # huggingface_hub passes on its HTTP client's exceptions
        if isinstance(error, OSError) and error.errno in FILESYSTEM_ERRNOS:
            raise
        cause = error.__cause__ or error
        if (response := getattr(cause, "response", None)) is not None:
            reason = f"the Hub responded with HTTP {response.status_code}. Check HF_TOKEN, or retry later."
        else:
            reason = (
                f"the Hub is unreachable, and the file is not cached ({type(cause).__name__}). "
                "Check the network and HF_HUB_OFFLINE."
            )
    raise UserError(f"Cannot download {filename} from {url}: {reason}")
