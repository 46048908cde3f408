import json
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from gric_ray import GricRayError, InputError
from gric_ray.io import files
from gric_ray.results.lease import leased
from tests.support import processes

HOLD = """
import sys, time
from gric_ray.results.lease import leased
with leased(sys.argv[1], patience=1):
    print(flush=True)
    time.sleep(600)
"""


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "out")
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}"


def as_of_another_machine(folder):
    (url,) = (f"{folder}/{name}" for name in files.sizes(folder) if name.endswith(".json"))
    files.write(url, json.dumps(json.loads(files.read(url)) | {"machine": ["elsewhere"]}).encode())


@pytest.mark.parametrize("elsewhere", [False, True], ids=["here", "elsewhere"])
def test_a_living_holder_is_named_and_a_killed_one_blocks_nothing(folder, elsewhere):
    with processes.started([sys.executable, "-c", HOLD, folder]) as holder:
        assert holder.stdout.readline()
        if elsewhere:
            as_of_another_machine(folder)
        with pytest.raises(InputError, match=f"process {holder.pid},"), leased(folder):
            pass
    with leased(folder, patience=1) as lease:
        lease.require()
    assert [name for name in files.sizes(folder) if "lease" in name] == []


def test_of_jobs_that_start_together_one_holds_the_folder(folder):
    start, end = threading.Barrier(4), threading.Barrier(4)

    def holds(_):
        start.wait()
        try:
            with leased(folder, patience=6):
                end.wait(60)
            return True
        except InputError:
            end.wait(60)
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(holds, range(4))) == 1


def test_a_holder_that_was_taken_for_dead_stops_writing(folder):
    with leased(folder) as lease:
        files.remove(lease.url)
        with pytest.raises(GricRayError, match="no longer holds"):
            lease.require()
