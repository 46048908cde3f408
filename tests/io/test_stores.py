"""HTTP servers, public buckets, Google Cloud Storage and the hub, each on loopback."""

import contextlib
import http.server
import json
import os
import re
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import data, processes

PICTURES = data.strays(3)


@contextlib.contextmanager
def serving(answer):
    """`answer` takes the request, and gives a status, headers and a body. Only the headers can give it a length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def ranged(request, body):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, {"Content-Length": len(body)}, body
    piece = body[int(span[1]) : int(span[2]) + 1]
    return 206, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(body)}", "Content-Length": len(piece)}, piece


@pytest.mark.parametrize("manner", ["ranges", "no ranges", "no length", "signed", "busy"])
@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz", "x.zip", "x.parquet", "x.txt"])
def test_every_kind_is_read_from_any_web_server(tmp_path, manner, name):
    query, seen = "?X-Amz-Credential=a/b&X-Amz-Signature=c.d" * (manner == "signed"), set()

    def answer(request):
        path = urlsplit(request.path).path
        if request.command != "GET" or not request.path.endswith(query):
            return 403, {}, b""
        if manner == "busy" and (key := (path, request.headers["Range"])) not in seen:
            seen.add(key)
            return 503, {}, b""
        body = (tmp_path / path[1:]).read_bytes()
        return {"no ranges": (200, {"Content-Length": len(body)}, body), "no length": (200, {}, body)}.get(
            manner
        ) or ranged(request, body)

    with serving(answer) as url:
        data.write_folder(tmp_path, PICTURES | {"x.txt": "".join(f"{url}/{n}{query}\n" for n in PICTURES).encode()})
        for tar in ("x.tar", "x.tar.gz"):
            data.write_tar(tmp_path / tar, PICTURES)
        data.write_zip(tmp_path / "x.zip", PICTURES)
        data.write_parquet(tmp_path / "x.parquet", {"image": list(PICTURES.values())})
        found = data.listed(f"{url}/{name}{query}", tmp_path / "listing")
    assert list(found.values()) == [(None, png) for png in PICTURES.values()]
    assert name == "x.txt" or "Signature" not in "".join(found)


def test_one_refusal_among_many_urls_is_one_error_row(tmp_path):
    with serving(lambda r: (403, {}, b"") if "001" in r.path else ranged(r, PICTURES[r.path[1:]])) as url:
        (tmp_path / "x.txt").write_text("".join(f"{url}/{name}\n" for name in PICTURES))
        first, refused, last = (
            contents for _, contents in data.listed(tmp_path / "x.txt", tmp_path / "listing").values()
        )
    assert (first, last) == (PICTURES["000.png"], PICTURES["002.png"])
    assert re.match("cannot read: access to .*001.png is denied .HTTP 403", str(refused))


LIST = """
import sys
from tests.support import data
print(sorted((label, len(png)) for label, png in data.listed(sys.argv[1], sys.argv[2]).values()))
"""


def in_a_process(*arguments, **variables):
    """These libraries read their settings when they are imported."""
    code, out, err = processes.finished(arguments, env=os.environ | variables, cwd=data.ROOT)
    return (out if code == 0 else err).strip().splitlines()[-1]


def test_a_public_bucket_needs_no_credentials(s3, tmp_path):
    s3.fs.mkdir("public")
    s3.fs.pipe("public/set/cat/0.png", PICTURES["000.png"])
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": ["arn:aws:s3:::public*"],
    }
    s3.fs.call_s3(
        "put_bucket_policy", Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    nobody = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "HOME": str(tmp_path)}
    said = in_a_process(sys.executable, "-c", LIST, "s3://public/set", tmp_path, **nobody)
    assert said == str([("cat", len(PICTURES["000.png"]))])


def test_a_refusal_by_google_names_its_cause_and_cure(tmp_path):
    body = json.dumps(
        {"error": {"code": 403, "message": "The caller does not have storage.objects.get access."}}
    ).encode()
    with serving(lambda _: (403, {"Content-Length": len(body)}, body)) as url:
        only_here = {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        said = in_a_process(
            *processes.GRIC_RAY, "embed", "x=gs://bucket/x", "--out", tmp_path, NO_GCE_CHECK="true", **only_here
        )
    assert re.fullmatch(
        "gric-ray: access to gs://bucket/x is denied .The caller does not.*GOOGLE_APPLICATION_CRED.*", said
    )


def test_the_hub_serves_data_sets_and_a_gated_model_is_explained(tmp_path):
    stored = {f"train/{label}/0.png": png for label, png in zip("abc", PICTURES.values(), strict=True)}

    def answer(request):
        path = unquote(urlsplit(request.path).path)
        if "gated" in path:
            return 403, {"X-Error-Code": "GatedRepo", "Content-Length": 0}, b""
        if "/resolve/" in path:
            return ranged(request, stored[path.partition("/main/")[2]])
        record = {"id": "me/photos", "sha": "0" * 40}
        if "/tree/" in path:
            inside = f"{path.partition('/main')[2]}/".lstrip("/")
            names = sorted(
                {inside + name[len(inside) :].partition("/")[0] for name in stored if name.startswith(inside)}
            )
            record = [
                {"type": "file" if n in stored else "directory", "path": n, "oid": n, "size": len(stored.get(n, ""))}
                for n in names
            ]
        return 200, {"Content-Length": len(body := json.dumps(record).encode())}, body

    with serving(answer) as url:
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        said = in_a_process(sys.executable, "-c", LIST, "hf://datasets/me/photos", tmp_path, **hub)
        assert said == str([(name[6], len(png)) for name, png in stored.items()])
        source = data.write_folder(tmp_path / "in", PICTURES)
        said = in_a_process(
            *processes.GRIC_RAY, "embed", f"x={source}", "--out", tmp_path / "out", "--model", "me/gated", **hub
        )
    assert said == "gric-ray: the model me/gated is gated: accept its terms on the hub, and set HF_TOKEN"
