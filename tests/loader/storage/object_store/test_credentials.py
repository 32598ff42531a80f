"""Finding S3 credentials again when the store refuses them."""

import fsspec.config
import pytest

from feedline_loader.storage.object_store import client as client_module
from feedline_loader.storage.object_store.client import ObjectStoreClient, map_concurrently
from feedline_loader.storage.object_store.urls import ObjectUrl
from feedline_protocol.errors import SourceError


@pytest.fixture
def write_key(monkeypatch, tmp_path):
    """Leaves the credentials file as the only source of credentials."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path := tmp_path / "credentials"))
    return lambda key: path.write_text(
        f"[default]\naws_access_key_id = {key}\naws_secret_access_key = dummy\n"
    )


@pytest.fixture
def url(bucket):
    bucket.put("a.jpg", b"content")
    return ObjectUrl.parse(f"{bucket.url}/a.jpg")


@pytest.fixture
def searches(monkeypatch):
    """Has an item for each search for credentials."""
    schemes, driver_for = [], client_module.driver_for
    monkeypatch.setattr(client_module, "driver_for", lambda s: schemes.append(s) or driver_for(s))
    return schemes


def test_renewed_credentials_are_read_once_for_all_requests(write_key, url, relay, searches):
    write_key("first")
    client = ObjectStoreClient()
    assert client.read(url, 100) == b"content"
    relay.expired_keys.append("first")
    write_key("second")
    assert map_concurrently(lambda _: client.read(url, 100), range(8)) == [b"content"] * 8
    assert len(searches) == 2
    relay.expired_keys.append("second")
    with pytest.raises(SourceError, match="ExpiredToken"):
        client.head(url)
    write_key("third")
    assert client.head(url).size == len(b"content")


def test_credentials_may_appear_late(write_key, url):
    client = ObjectStoreClient()
    with pytest.raises(SourceError, match="Unable to locate credentials"):
        client.read(url, 100)
    write_key("late")
    assert client.read(url, 100) == b"content"


def test_denied_access_only_rarely_starts_a_search(url, relay, searches, monkeypatch):
    client = ObjectStoreClient()
    relay.faults.append((403, "AccessDenied"))
    with pytest.raises(SourceError, match="AccessDenied"):
        client.read(url, 100)
    assert len(searches) == 1
    monkeypatch.setattr(client_module, "_MIN_SECONDS_BETWEEN_SEARCHES", 0)
    relay.faults.append((403, "AccessDenied"))
    assert client.read(url, 100) == b"content"
    assert len(searches) == 2


@pytest.mark.parametrize(
    ("settings", "signature"),
    [({"key": "set", "secret": "dummy"}, "AWS4-HMAC-SHA256 Credential=set"), ({"anon": True}, "")],
)
def test_direct_reads_follow_fsspecs_settings(settings, signature, bucket, relay, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    bucket.put("a.jpg", public=True)
    client, url = ObjectStoreClient(), ObjectUrl.parse(f"{bucket.url}/a.jpg")
    assert client.read(url, 100) == client.read(url, 100) == b"a.jpg"
    _, headers = relay.latest
    assert "User-Agent" not in headers
    assert headers.get("Authorization", "").partition("/")[0] == signature
