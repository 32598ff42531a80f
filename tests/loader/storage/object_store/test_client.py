import numpy as np
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from feedline_loader.storage.object_store.client import ObjectStoreClient
from feedline_loader.storage.object_store.s3_direct import Signer
from feedline_loader.storage.object_store.urls import ObjectUrl
from feedline_protocol.errors import ServerError, SourceError
from feedline_protocol.sources import Folder, Items, TFRecord
from support.buckets import opened_in
from support.file_sources import column
from support.tfrecords import numbered, write_shard

ONE = np.array([0])


@pytest.fixture(params=[Items(["a.jpg"]), TFRecord("a.tfrecord")], ids=["file", "record"])
def spec(request, bucket, tmp_path):
    bucket.put("a.jpg", numbered(1)[0]["image"])
    bucket.put("a.tfrecord", write_shard(tmp_path / "shard", numbered(1)).read_bytes())
    return request.param


def test_transient_errors_are_never_bad_samples(spec, bucket, relay, tmp_path):
    relay.faults += [503, "cut", "drop"]
    source = opened_in(spec, [bucket.url], tmp_path)
    for fault in (500, 429, "cut", "drop"):
        relay.faults += [fault] * 2
        rows = source.read(ONE, ["image"])
        assert not relay.faults
        assert not rows.errors
        assert bytes(rows.columns["image"][0]) == numbered(1)[0]["image"]


def test_persistent_faults_raise_until_they_stop(spec, bucket, relay, tmp_path):
    source = opened_in(spec, [bucket.url], tmp_path, retry_seconds=0.05)
    for fault, error in [(503, ServerError), ("drop", ServerError), (403, SourceError)]:
        relay.faults += [fault] * 100
        with pytest.raises(error, match=f"{bucket.url}/a"):
            source.read(ONE, ["image"])
        relay.faults.clear()
        assert not source.read(ONE, ["image"]).errors


@pytest.mark.parametrize("code", ["Throttling", "KMS.ThrottlingException", "RequestLimitExceeded"])
def test_throttling_is_retried_whatever_its_status(code, bucket, relay):
    bucket.put("a.jpg")
    client, url = ObjectStoreClient(), ObjectUrl.parse(f"{bucket.url}/a.jpg")
    for request in (
        lambda: client.read(url, 100),
        lambda: client.head(url),
        lambda: list(client.list_pages(url._replace(key=""), recursive=True)),
    ):
        expected = request()
        relay.faults += [(400, code)] * 3
        assert request() == expected
        assert not relay.faults


def test_lasting_throttling_does_not_blame_the_credentials(bucket, relay):
    relay.faults += [(400, "Throttling")] * 100
    with pytest.raises(ServerError, match="HTTP 400 Throttling") as caught:
        ObjectStoreClient(retry_seconds=0.05).head(ObjectUrl.parse(f"{bucket.url}/a.jpg"))
    assert "credentials" not in str(caught.value)


def test_a_cached_file_is_not_sent_again_until_it_changes(bucket, relay, tmp_path):
    bucket.put("a.jpg", b"old")
    for status in (200, 304):
        source = opened_in(Folder("."), [bucket.url], tmp_path, cache_bytes=1 << 20)
        relay.reset()
        assert column(source, "image") == column(source, "image") == [b"old"]
        assert relay.statuses() == [status, 304]
    bucket.put("a.jpg", b"new")
    assert column(source, "image") == [b"new"]
    bucket.remove("a.jpg")
    assert source.read(ONE, ["image"]).errors


def test_cached_records_need_no_request_and_belong_to_one_version(bucket, relay, tmp_path):
    for first in (1, 5):
        bucket.put("a.tfrecord", write_shard(tmp_path / "shard", numbered(2, first)).read_bytes())
        source = opened_in(TFRecord("."), [bucket.url], tmp_path, cache_bytes=1 << 20)
        assert column(source, "label") == [[first], [first + 1]]
        relay.reset()
        assert column(source, "label") == [[first], [first + 1]]
        assert not relay.seen


def test_later_reads_bypass_s3fs_and_reuse_a_connection(bucket, relay, tmp_path):
    bucket.put("a b+é.jpg", b"content")
    source = opened_in(Items(["a b+é.jpg"]), [bucket.url], tmp_path)
    requests = []
    for _ in range(2):
        assert column(source, "image") == [b"content"]
        requests.append(relay.latest)
    (first_peer, _), (peer, headers) = requests
    assert peer == first_peer
    assert "User-Agent" not in headers
    assert "/us-east-1/s3/aws4_request" in headers["Authorization"]


@pytest.mark.parametrize("token", [None, "session"])
def test_direct_reads_are_signed_as_botocore_signs(token):
    credentials, path = Credentials("dummy", "secret", token), "/bucket/a%20b%2B%C3%A9~.jpg"
    request = AWSRequest("GET", f"http://127.0.0.1:9000{path}")
    S3SigV4Auth(credentials, "s3", "eu-west-1").add_auth(request)
    timestamp = request.headers["X-Amz-Date"]
    ours = Signer(credentials, "eu-west-1").headers("GET", "127.0.0.1:9000", path, timestamp)
    assert ours["authorization"] == request.headers["Authorization"]
