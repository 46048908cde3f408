import io
import logging
import os
import shutil
import subprocess
import sys
import types
import uuid

import pytest

from tests.support import data, processes
from tests.support.servers import Relay

# Set before anything imports Ray or an AWS client, and inherited by every process that the tests start.
_RELAY_PORT = processes.free_port()
for _name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "FSSPEC_"))]:
    del os.environ[_name]
os.environ |= {
    "OPENBLAS_NUM_THREADS": "1",  # idle threads spin, and would take the cores from the other tests
    "OMP_WAIT_POLICY": "PASSIVE",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": uuid.uuid4().hex,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_RELAY_PORT}",
    "AWS_ACCESS_KEY_ID": "gric-ray-tests",
    "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_MAX_ATTEMPTS": "1",  # so that injected faults reach gric-ray's own retries
    "PYTHONPATH": str(data.ROOT / "tests/support/hooks"),
}


def require_program(*names):
    """Missing programs skip a test on a developer's machine, and fail it in CI."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on the PATH")
    return path


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["GRIC_RAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    from tests.support import models

    return models.clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def settings(clip, tmp_path_factory):
    from gric_ray import Settings

    lexicon = tmp_path_factory.mktemp("words") / "words.txt"
    lexicon.write_text("\n".join(["lemon", "sky", "wall", "carton", "<b>bottle</b>", "tiger", "road", "ship"]))
    return Settings(model=clip, lexicon=lexicon, precision="fp32")


@pytest.fixture(scope="session")
def real_model():
    """The default model, downloaded if need be."""
    from gric_ray import InputError, StorageError
    from gric_ray.models.model import describe
    from gric_ray.settings import DEFAULT_MODEL

    try:
        return describe(DEFAULT_MODEL)
    except (InputError, StorageError) as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the real weights are out of reach: {error}")


@pytest.fixture(scope="session")
def local_ray():
    import ray

    from gric_ray.engine.cluster.session import start_local

    start_local(num_cpus=2, num_gpus=0, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture
def in_process(local_ray):
    """Makes the test's jobs quicker. Wider fixtures, and child processes, still use actors and draw charts."""
    from tests.support import folders

    with folders.encoding_in_process(), folders.without_charts():
        yield


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for name, contents in {"id": data.colours(30), "id_test": data.colours(10, 100), "new": data.strays(24)}.items():
        data.write_folder(root / name, contents)
    return root


@pytest.fixture(scope="session")
def reference(local_ray, images, settings, tmp_path_factory):
    """An undisturbed job, for others to be compared with. Do not change its folder."""
    import gric_ray

    out = tmp_path_factory.mktemp("reference")
    return gric_ray.run(
        images / "id", id_test=images / "id_test", score={"new": images / "new"}, out=out, settings=settings
    )


@pytest.fixture(scope="session")
def messy(tmp_path_factory):
    if not data.SHARED.exists():
        pytest.skip("the generator of messy images in ../shared is absent")
    out, photo = tmp_path_factory.mktemp("messy"), data.SHARED / "data/grocery/fit/Anjou/Anjou_001.jpg"
    subprocess.run([sys.executable, data.SHARED / "tools/make_messy_images.py", photo, out], check=True)
    return out


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real MinIO behind a relay that can inject faults. Its bucket is s3://bucket."""
    import s3fs

    port = processes.free_port()
    command = [require_program("minio"), "server", tmp_path_factory.mktemp("minio"), "--address", f"127.0.0.1:{port}"]
    environment = os.environ | {
        "HOME": str(tmp_path_factory.mktemp("minio-home")),
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    relay = Relay(port)
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with processes.started(command, env=environment, **silent) as minio, relay.serving(_RELAY_PORT):
        processes.wait_until(lambda: processes.is_listening(port), minio)
        fs = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)

        def has_bucket():
            try:
                fs.mkdir("bucket")
            except OSError:  # it listens a moment before it serves
                return False
            return True

        def upload(folder, key):
            fs.pipe({f"bucket/{key}/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()})
            return f"s3://bucket/{key}"

        processes.wait_until(has_bucket, minio)
        yield types.SimpleNamespace(fs=fs, relay=relay, upload=upload)


@pytest.fixture(scope="session")
def audited(local_ray, settings, tmp_path_factory):
    """An audit of two sets with planted faults. Do not change its folder."""
    from PIL import Image, ImageOps

    import gric_ray

    root, train = tmp_path_factory.mktemp("audit"), data.scenes(30)

    def opened(name):
        return Image.open(io.BytesIO(train[name]))

    train |= {
        "red/twin.png": train["red/000.png"],
        "red/small.jpg": data.encoded(ImageOps.mirror(opened("red/000.png")).resize((100, 75)), "JPEG"),
        "blue/conflict.png": data.encoded(opened("green/001.png").crop((8, 5, 160, 120))),
        "green/misfiled.png": train.pop("blue/002.png"),
        "blue/blank.png": data.encoded(Image.new("RGB", (160, 120), "blue")),
        "blue/broken.png": b"?",
    }
    train |= {f"red/{data.MARKUP}{n}.png": data.encoded(data.scene(n, (230, 230, 30))) for n in range(3)}
    test = data.scenes(5, 100) | {"green/leak.jpg": data.encoded(opened("green/005.png"), "JPEG")}
    sets = {name: data.write_folder(root / name, files) for name, files in {"train": train, "test": test}.items()}
    return gric_ray.audit(sets, out=root / "out[1]", settings=settings)


@pytest.fixture
def warned():
    """What gric-ray warns of meanwhile. `caplog` misses it once the command line has taken the logger over."""
    messages, handler, log = [], logging.Handler(logging.WARNING), logging.getLogger("gric_ray")
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture(scope="session")
def box_settings(tmp_path_factory):
    from gric_ray import Settings
    from tests.support import models

    return Settings(model=models.dinov2(tmp_path_factory.mktemp("dinov2")), precision="fp32", decoding="exact")


@pytest.fixture(scope="session")
def box_audit(local_ray, box_settings, tmp_path_factory):
    """An audit of a YOLO data set with one fault in each of its first seven images. Do not change its folder."""
    from tests.support import detection

    root = tmp_path_factory.mktemp("boxes")
    source = data.write_folder(root / "data", detection.files_of("yolo", detection.with_faults()))
    return detection.audit(source, root / "out", box_settings)
