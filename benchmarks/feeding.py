"""Measures whether the pipeline keeps a GPU busy. It needs no GPU: a mock encoder sleeps in its place."""

import argparse
import contextlib
import io
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import ray
from PIL import Image
from tabulate import tabulate

import gric_ray
from benchmarks import inputs
from gric_ray.engine.cluster.session import start_local
from gric_ray.engine.encode import config, selection


class StandIn:
    """A mock of the GPU runtime that sleeps and logs each call. A partial batch takes as long as a full one."""

    def __init__(self, log, rate, encoder):
        self._log, self._rate, self._step, self._dimensions = log, rate, encoder.batch_size, encoder.spec.dimensions
        self.batch_size = 4 * self._step

    def __call__(self, images):
        start, batches = time.time(), -(-len(images) // self._step)
        time.sleep(batches * self._step / self._rate)
        with open(self._log, "a") as log:
            print(start, time.time(), len(images), batches * self._step, file=log)
        return np.array([np.resize(image[0, :4], self._dimensions) for image in images], np.float32) + 1


@dataclass
class Fed:
    images: int = 0
    busy: float = 0  # the fraction of the time spent encoding, from the first batch to the last
    full: float = 0  # the fraction of batch slots that held an image


@contextlib.contextmanager
def standing_in(rate):
    """Make jobs and datasets use the mock encoder within the block. Yields a `Fed`, which is filled in on exit."""
    fed = Fed()
    with tempfile.NamedTemporaryFile() as log:

        def made(*arguments, **options):
            return replace(config.EncodingConfig(*arguments, **options), start=partial(StandIn, log.name, rate))

        with mock.patch.multiple(selection, _hardware=lambda _: (1, "cuda"), EncodingConfig=made):
            yield fed
        starts, ends, images, places = np.loadtxt(log.name, ndmin=2).T
    fed.images, fed.full = int(images.sum()), images.sum() / places.sum()
    fed.busy = (ends - starts).sum() / (ends.max() - starts.min())


def small(jpeg):
    data = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).resize((64, 48)).save(data, "JPEG")
    return data.getvalue()


def write_tars(folder, files, count, each):
    """Write `count` images as tars of `each`, with one image in a hundred broken."""
    members = (b"broken" if number % 100 == 50 else files[number % len(files)] for number in range(each))
    return inputs.write_shards(folder, members, count // each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=40, help="of work for the stand-in, in each case")
    seconds, rows = parser.parse_args().seconds, []
    start_local(num_gpus=1, log_to_driver=False)
    photos = list(inputs.jpegs(200))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # Each rate is about two thirds of what two cores can decode.
        for side, files, rate in ((224, photos, 250), (32, list(map(small, photos)), 2500)):
            settings = gric_ray.Settings(model=inputs.random_siglip(scratch / f"{side}", near_free=True, side=side))
            for each in (2000, 300, None):
                with standing_in(rate) as fed:
                    if each:
                        source = write_tars(scratch / f"{side}-{each}", files, rate * seconds, each)
                        gric_ray.embed({"x": source}, out=f"{source}-out", settings=settings)
                    else:
                        dataset = ray.data.range(rate * seconds, override_num_blocks=rate * seconds // 1000)
                        dataset = dataset.map(lambda row, files=files: {"image": files[row["id"] % len(files)]})
                        gric_ray.embed_dataset(dataset, settings=settings).drop_columns(["image"]).materialize()
                case = f"tars of {each:,}" if each else "embed_dataset"
                rows.append([side, rate, case, fed.images, f"{fed.busy:.1%}", f"{fed.full:.1%}"])
                print(rows[-1], flush=True)
    print(inputs.hardware(), tabulate(rows, ["px", "images/s", "source", "images", "busy", "full"], "github"), sep="\n")


if __name__ == "__main__":
    main()
