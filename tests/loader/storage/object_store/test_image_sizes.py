"""The image sizes that aspect-ratio buckets need, for images in object storage."""

from feedline import Field, Recipe, ops, sources
from feedline_loader.batch.aspect_buckets import assign_buckets
from feedline_loader.sources import SourceContext, open_source
from feedline_loader.sources.sampling.values import ValueReader
from feedline_loader.storage.object_store.client import ObjectStoreClient
from feedline_loader.storage.roots import Roots
from support.images import encoded, picture


def test_cached_sizes_are_checked_with_one_listing_per_folder(bucket, relay, tmp_path):
    for number in range(6):
        bucket.put(f"class{number // 3}/{number}.jpg", encoded(picture(number, 20, 40)))
    roots = Roots([bucket.url], ObjectStoreClient(tmp_path, 0, 20))
    spec, context = sources.Folder(bucket.url), SourceContext(roots, roots.paths[0], tmp_path)
    reader = ValueReader(open_source(spec, context), spec, context)
    recipe = Recipe(spec, [Field("image", [ops.Decode(), ops.AspectBuckets([(8, 16), (16, 8)])])])
    assert assign_buckets(reader, recipe).tolist() == [0] * 6
    relay.reset()
    assert assign_buckets(reader, recipe).tolist() == [0] * 6
    assert relay.statuses() == [200, 200]
    bucket.put("class1/5.jpg", encoded(picture(5, 40, 20)))
    assert assign_buckets(reader, recipe).tolist() == [0] * 5 + [1]
