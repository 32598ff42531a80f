"""Reading over TLS from rclone's S3 server, which verifies signatures. The emulator does not."""

import subprocess

import pytest

from feedline_loader.storage.object_store import s3_direct
from feedline_loader.storage.object_store.s3 import S3Driver
from feedline_protocol.errors import ServerError, SourceError
from feedline_protocol.sources import Auto
from support.buckets import only_loopback, opened_in, rclone_server
from support.file_sources import column, touch
from support.tfrecords import numbered, write_shards

pytestmark = pytest.mark.skipif(
    "s3" not in subprocess.getoutput("rclone serve --help").split(),
    reason="needs rclone 1.65 or later",
)

NAMES = ["cat/a b+c%20.jpg", "cat/é?versionId=1#2.jpg", "dog/x::y~(1)*'&.png"]
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
    "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign "
    "-keyout key.pem -out cert.pem"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    top = tmp_path_factory.mktemp("rclone")
    data = top / "data"
    touch(data / "photos", *NAMES)
    (data / "list.tsv").write_text("".join(f"photos/{name}\t1\n" for name in NAMES))
    write_shards(data / "shards", numbered(4), shards=2)
    subprocess.run(CERTIFICATE.split(), cwd=top, check=True, capture_output=True)
    with rclone_server(top, "--cert", top / "cert.pem", "--key", top / "key.pem") as endpoint:
        yield top, endpoint


@pytest.fixture
def folder(served):
    """The folder that is served as s3://data."""
    top, endpoint = served
    s3_direct._tls_context.cache_clear()
    with only_loopback(endpoint), pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_CA_BUNDLE", str(top / "cert.pem"))
        yield top / "data"


@pytest.mark.parametrize("path", ["photos", "list.tsv", "shards"])
def test_the_server_accepts_the_signatures_of_direct_reads(path, folder, tmp_path):
    expected = column(opened_in(Auto(path), [folder], tmp_path), "image")
    source = opened_in(Auto(path), ["s3://data"], tmp_path)
    assert column(source, "image") == expected
    with pytest.MonkeyPatch.context() as patch:
        # A refused direct read would otherwise be repeated through s3fs, unnoticed.
        patch.delattr(S3Driver, "_get")
        assert column(source, "image") == expected


def test_a_wrong_secret_is_refused(folder, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(SourceError, match="SignatureDoesNotMatch"):
            opened_in(Auto("photos"), ["s3://data"], tmp_path)


def test_an_unknown_certificate_is_refused(folder, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_CA_BUNDLE")
        with pytest.raises(ServerError, match="certificate"):
            opened_in(Auto("photos"), ["s3://data"], tmp_path, retry_seconds=0)
