"""Credentials in URLs reach neither another host nor a message."""

import traceback

import pytest

import wbgan_dist
from wbgan_dist.data import storage
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.urls import get_credentials, redact_url, redact_urls_in_text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://me:SECRET@host/home/me@lab.org/shards", "%40"),
        ("https://me:SECRET@host/icons@2x", "%40"),
        ("https://me:a@SECRET/b@host/shards", "%40"),
        ("https://me:a?b@SECRET/c@host/shards", "%40"),
        ("https://me:a@SECRET?b@host/shards", "%40"),
        ("https://host/shards#token=SECRET", "fragment"),
    ],
)
def test_ambiguous_url_is_rejected_before_any_request(monkeypatch, url, expected):
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: pytest.fail("A connection was opened."))
    with pytest.raises(UserError, match=expected) as raised:
        storage.get_file_signature(url)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "expected_credentials", "expected_address"),
    [
        ("https://me:a?b@c@host/shards", ("me", "a?b@c"), "https://host/shards"),
        ("https://me:a%40b@host/icons%402x?mail=me@lab.org", ("me", "a@b"), "https://host/icons%402x"),
        ("https://token@host/icons@2x", ("token", ""), "https://host/icons@2x"),
        ("s3://key:a/b@bucket/shards", ("key", "a/b"), "s3://bucket/shards"),
    ],
)
def test_credentials_are_split_from_the_address(url, expected_credentials, expected_address):
    assert (get_credentials(url), redact_url(url)) == (expected_credentials, expected_address)


@pytest.mark.parametrize(
    "url",
    [
        "hf://datasets/a/b@main",
        "hf://datasets/a/b@v1.0/shards",
        "https://host/icons@2x",
        "https://host:8443/icons@2x.tar",
        "http://[::1]:8000/icons@2x",
        "http://localhost:8000/home/me@lab.org/shards",
        "https://data.lab.org/home/me@lab.org/shards#2",
    ],
)
def test_url_without_credentials_keeps_its_at_sign(url):
    assert (get_credentials(url), redact_url(url), redact_urls_in_text(url)) == (None, url, url)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("me:SECRET@127.0.0.1:8000/shards?sig=SECRET", "…127.0.0.1:8000/shards…"),
        ("https://lab.org/shards#token=SECRET", "https://lab.org/shards"),
        ("https://me:1234/SECRET@lab.org/shards", "https://…lab.org/shards"),
        ("https://SEC/RET@lab.org/shards", "https://…lab.org/shards"),
        ("['https://me:SEC RET@lab.org/shards?sig=SECRET']", "['https://lab.org/shards']"),
        ("timm:resnet18.a1_in1k@64", "timm:resnet18.a1_in1k@64"),
        ("icons.zip:large/icon@2x.png", "icons.zip:large/icon@2x.png"),
        ("shard-00?.tar", "shard-00?.tar"),
    ],
)
def test_user_error_omits_secrets_and_keeps_other_text(text, expected):
    assert UserError(f"Cannot read {text}. Check it.").args == (f"Cannot read {expected}. Check it.",)


@pytest.mark.parametrize(
    "call",
    [
        lambda url: wbgan_dist.train(url),
        lambda url: wbgan_dist.load_generator(url),
        lambda url: wbgan_dist.train("demo", {"data.path": [url]}),
    ],
)
def test_python_api_traceback_omits_credentials(call):
    url = "https://me:SECRET@example.invalid/shards?sig=SECRET"
    with pytest.raises(UserError, match=r"example\.invalid/shards") as raised:
        call(url)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
