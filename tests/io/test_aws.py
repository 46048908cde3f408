"""AWS credential lookups and S3 Express listings, with the real clients against one mock server on loopback."""

import functools
import json
import os
import random
import types
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from botocore.loaders import create_loader

from gric_ray import StorageError
from gric_ray.data.sources import file_ranges, walk
from gric_ray.io import files, remote
from tests.io.test_stores import serving

EXPIRY = "2100-01-01T00:00:00Z"
ROLE = json.dumps({"AccessKeyId": "role", "SecretAccessKey": "mock", "Token": "mock", "Expiration": EXPIRY})
SESSION = (
    "<CreateSessionResult><Credentials><AccessKeyId>session</AccessKeyId><SecretAccessKey>mock</SecretAccessKey>"
    f"<SessionToken>mock</SessionToken><Expiration>{EXPIRY}</Expiration></Credentials></CreateSessionResult>"
)
SHARED_LOADER = functools.cache(create_loader)  # each new client would parse the description of S3 again
NAMES = sorted([f"day{day}/{n:02}.png" for day in (1, 10, 2) for n in range(10)] + ["day1.png", "day1/é/0.png"])


def listing(bucket, query):
    """Answer ListObjectsV2 as a directory bucket does: in no order, and in pages that may be short or empty."""
    prefix, start = query.get("prefix", ""), int(query.get("continuation-token", -12))
    if bucket.endswith("-s3") and ("start-after" in query or prefix[-1:] not in ("", "/")):
        return 400, "<Error><Code>InvalidRequest</Code></Error>"
    keys = {key for name in NAMES if (key := f"set/{name}").startswith(prefix)}
    if "delimiter" in query:
        keys = {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys}
    entries = [
        f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
        if key.endswith("/")
        else f"<Contents><Key>{key}</Key><Size>3</Size><ETag>{key}</ETag></Contents>"
        for key in random.Random(0).sample(sorted(keys), len(keys))
    ]
    return 200, (
        f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{''.join(entries[max(start, 0) : start + 12])}"
        f"<IsTruncated>{str(start + 12 < len(keys)).lower()}</IsTruncated>"
        f"<NextContinuationToken>{start + 12}</NextContinuationToken></ListBucketResult>"
    )


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """A node whose only credentials are its role's. The next `misses` lookups fail, and only "open" keys are public."""
    state = types.SimpleNamespace(misses=0, lookups=0)

    def answer(request):
        path, query = unquote(urlsplit(request.path).path), dict(parse_qsl(urlsplit(request.path).query, True))
        is_signed = "Authorization" in request.headers
        if path.endswith("/security-credentials/") or path == "/container":
            state.lookups, state.misses = state.lookups + 1, state.misses - 1
            return (503, "") if state.misses >= 0 else (200, ROLE if path == "/container" else "role")
        if path.startswith("/latest/"):
            return 200, "token" if path.endswith("/token") else ROLE
        if not is_signed and "open" not in path:
            return 403, "<Error><Code>AccessDenied</Code></Error>"
        if "list-type" in query:
            return listing(path.strip("/"), query)
        if "session" in query:
            return 200, SESSION
        return (404, "") if "/set" in path else (200, "signed" if is_signed else "anonymous")

    def with_length(request):
        status, text = answer(request)
        return status, {"Content-Length": len(text.encode())}, text.encode()

    with serving(with_length) as state.url, monkeypatch.context() as patch:
        for name in ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_ENDPOINT_URL"):
            patch.setenv(name, state.url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.delenv(name)
        patch.setenv("HOME", os.fspath(tmp_path))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # last, once the service's address is the mock's
        patch.setattr("botocore.session.create_loader", SHARED_LOADER)
        patch.setattr(remote, "_filesystems", {})
        patch.setattr(remote, "_anonymous_hosts", set())
        patch.setattr(remote.tenacity, "wait_random_exponential", lambda *_, **__: remote.tenacity.wait_fixed(0.01))
        state.setenv = patch.setenv
        yield state


def test_missed_lookups_are_repeated_once_for_all_threads_until_the_role_is_found(aws):
    aws.misses = 4  # as many as the tries that a denied request gets
    assert set(files.threaded_map(files.read, [f"s3://bucket/{n}" for n in range(16)])) == {b"signed"}
    assert aws.lookups < 16


@pytest.mark.parametrize("root", ["s3://bucket", "simplecache::s3://bucket"])
def test_anonymous_access_lasts_only_until_it_is_denied(aws, root):
    aws.misses = 1
    assert [files.read(f"{root}/open{n}") for n in range(3)] == [b"anonymous"] * 3
    assert aws.lookups == 1
    assert files.read(f"{root}/private") == files.read(f"{root}/open") == b"signed"


def test_a_node_without_a_role_is_told_so_and_recovers_when_it_gets_one(aws, monkeypatch):
    aws.misses = 10**6
    monkeypatch.setattr(files, "RETRY_SECONDS", 0)
    with pytest.raises(StorageError, match=r"no credentials for s3://bucket/x: .*gave no instance role"):
        files.read("s3://bucket/x")
    aws.misses = 0
    assert files.read("s3://bucket/x") == b"signed"


def test_a_missed_lookup_of_a_containers_role_is_repeated(aws, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    aws.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{aws.url}/container")
    aws.misses = 3  # all of botocore's own tries
    assert files.read("s3://bucket/x") == b"signed"


@pytest.mark.parametrize("bucket", ["images--use1-az4--x-s3", "point--use1-az4--xa-s3"])
def test_s3_express_is_listed_whole_and_in_order(aws, monkeypatch, bucket):
    monkeypatch.setattr(file_ranges, "MAX_SHARD_FILES", 5)
    root = f"s3://{bucket}/set"
    for pattern, start in {"": "", "/day1*": "day1", "/day2/0*.png": "day2/"}.items():
        ranges = list(file_ranges.file_ranges(file_ranges.resolve(root + pattern)))
        found = [file for one in ranges for file in one.open()[0]]
        assert [file.url for file in found] == [f"{root}/{name}" for name in NAMES if name.startswith(start)]
        assert [file.version for file in found] == [file.url.split("/", 3)[3] for file in found]
        assert len(ranges) > 1
    assert walk.first_entries(root) == (["day1", "day10", "day2"], ["day1.png"])


def test_another_store_that_lists_out_of_order_loses_no_file_silently(aws, monkeypatch):
    assert [file.name for file in file_ranges.every_file("s3://unsorted/set")] == NAMES
    monkeypatch.setattr(file_ranges, "MAX_SHARD_FILES", 5)
    with pytest.raises(StorageError, match="does not list its keys in order"):
        file_ranges.every_file("s3://unsorted/set")
