"""Makes a server read whole S3 objects with obstore, for `object_storage.py --obstore`."""

import asyncio
import math
import os
from collections.abc import Sequence
from typing import Any

from obstore.store import S3Store

from feedline_loader.batch import reading
from feedline_loader.sources.files import reader
from feedline_loader.storage.object_store.driver import GetResponse, ObjectInfo
from feedline_loader.storage.object_store.s3 import S3Driver
from feedline_loader.storage.object_store.urls import ObjectUrl

BUCKET = "photos"

# With an endpoint and keys of its own, obstore looks for neither.
store = S3Store(
    BUCKET,
    endpoint=os.environ["AWS_ENDPOINT_URL"],
    access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
    secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    client_options={"allow_http": True},
)


def use_threads() -> None:
    """Replace only the request. The server's threads, retries and checks stay."""

    def get(driver: S3Driver, url: ObjectUrl, request: object) -> GetResponse:
        response = store.get(url.key)
        meta = response.meta
        return GetResponse(ObjectInfo(meta["size"], meta["e_tag"]), memoryview(response.bytes()))

    S3Driver.get = get


def use_asyncio() -> None:
    """Send all of a batch's requests at once, without the server's threads, retries or checks."""

    async def send(keys: list[str]) -> list[Any]:
        return await asyncio.gather(*map(store.get_async, keys))

    def read_rows(rows: Sequence[int], paths: list[bytes], contents: list[Any], *_: Any) -> None:
        keys = [paths[row].decode().removeprefix(f"s3://{BUCKET}/") for row in rows]
        # Awaiting each body as well takes more CPU time than reading the bodies in turn.
        for row, response in zip(rows, asyncio.run(send(keys)), strict=True):
            contents[row] = memoryview(response.bytes())

    # A split batch would start an event loop for every image.
    reading._SLOW_SECONDS_PER_SAMPLE = math.inf
    reader._read_rows = read_rows
