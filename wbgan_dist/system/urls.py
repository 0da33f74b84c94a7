"""Parse, join and redact URLs. Local paths pass through unchanged."""

import re
from urllib.parse import unquote

# Pasted passwords contain unescaped / ? and @, so `urlsplit` would leave a part of them in the host or path.
_USERNAME = r"[^/:?[]*:(?!\d+(?:[/?]|$))"  # with its colon; not a host with its port, nor an IPv6 address
_USERINFO = rf"{_USERNAME}[^@]*(?:@[^?]*)?|[^/?]*"
_PARAMETER = r"[\w-]+="  # a # starts a fragment only if this follows; otherwise it is in a file name
_AFTER_SCHEME = rf"(?:(?P<userinfo>{_USERINFO})@)?(?P<location>.*?)(?P<query>(?:\?|#{_PARAMETER}).*|\Z)"
_URL = re.compile(rf"(?P<scheme>\w+)://{_AFTER_SCHEME}", re.S)
# Redaction also covers invalid URLs: after a prefix such as `pipe:curl `, or with slashes merged by `Path`.
_SCHEME = r"(?:\w+://|(?:https?|s3):/)"
_ANY_URL = re.compile(rf"(?P<prefix>.*?\b{_SCHEME}){_AFTER_SCHEME}", re.S | re.I)

_WORD_END = r"""\S*[^\s.,;:'"`)\]]"""  # excludes the punctuation of the enclosing sentence
_URL_IN_TEXT = re.compile(rf"\b{_SCHEME}(?:[^\s/:?@]*:[^\s/@][^\n/@]*@)?{_WORD_END}", re.I)
_BEFORE_HOST = r"@(?=[\w.-]+:\d|[\w-]+\.[\w.-]+[/?])"  # not the @ of icon@2x.png or timm:NAME@64
# Probable secrets that are also valid paths. Requests use them as typed, and only messages omit them.
_PROBABLE_SECRETS = (
    rf"(?<![\w.%+-])[\w.%+-]+:(?!/|\d+/)\S+{_BEFORE_HOST}",  # user:password@host without a scheme
    rf"(?:(?<=http://)|(?<=https://))(?!localhost\b)[^\s./]+/\S*{_BEFORE_HOST}",  # https://TOK/EN@host
    rf"[?#]{_PARAMETER}{_WORD_END}",  # a query without a scheme
)


def get_scheme(path: str) -> str | None:
    """Return the scheme in lower case, or None for a local path."""
    return url["scheme"].lower() if (url := _URL.match(path)) else None


def redact_url(path: str) -> str:
    """Return `path` without credentials, query and fragment."""
    return url["prefix"] + url["location"] if (url := _ANY_URL.match(path)) else path


def redact_urls_in_text(text: str) -> str:
    """Redact every URL in a message or a command-line argument. The result is for display only."""
    text = _URL_IN_TEXT.sub(lambda url: redact_url(url[0]), text)
    return re.sub("|".join(_PROBABLE_SECRETS), "…", text)


def get_credentials(path: str) -> tuple[str, str] | None:
    """Return the username and password of a URL. Raise `UserError` if its host or its path is ambiguous."""
    from wbgan_dist.system.errors import UserError  # that module imports this one

    if not (url := _URL.match(path)):
        return None
    if url["query"].startswith("#"):
        raise UserError(f"{redact_url(path)} has a fragment. Remove it, or write the # in a path as %23.")
    if not (userinfo := url["userinfo"]):
        return None
    if re.search("@.*/", userinfo) or ("@" in url["query"] and "/" not in url["location"]):
        raise UserError(  # it quotes nothing, since any part may belong to the password
            f"The {url['scheme']}:// URL has credentials and more than one @, so its host is ambiguous. "
            "Write each @ in the password or the path as %40, or for s3:// set the keys in AWS_* variables."
        )
    username, _, password = userinfo.partition(":")
    return unquote(username), unquote(password)


def get_query(path: str) -> str:
    """Return the query of a URL with its leading `?`, or an empty string."""
    return url["query"] if (url := _URL.match(path)) else ""


def join_path(directory: str, name: str) -> str:
    """Append `name` to the path of `directory`, keeping its credentials and query."""
    return f"{directory.removesuffix(get_query(directory)).rstrip('/')}/{name}{get_query(directory)}"


def split_path(path: str) -> tuple[str, str]:
    """Return the directory and the name: the inverse of `join_path`."""
    directory, slash, name = path.removesuffix(get_query(path)).rpartition("/")
    return (directory or slash or ".") + get_query(path), name
