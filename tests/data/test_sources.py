import json
import os
import tarfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gric_ray import InputError
from gric_ray.data.rows import Batch
from gric_ray.data.sources import base
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.kinds import SOURCES
from tests.support.data import blobs, colours, discover, write_embeddings, write_folder, write_parquet, write_tar

IMAGES = colours(2)
PNG, OTHER = IMAGES["red/000.png"], IMAGES["blue/000.png"]


def indexes(source, **options):
    found = discover(source, **options)
    return [*found.unsaved.values(), *(i for file in found.containers for i in SOURCES[found.kind].indexes(file))]


def contents(source, **options):
    """{id: (label, the bytes or the reason why not)}"""
    reader = SOURCES[discover(source, **options).kind]
    items = [item for index in indexes(source, **options) for item in to_items(index.items)]
    data = reader.read([item for item in items if not item.problem])
    values = (item.problem or next(data) for item in items)
    return {i.id: (i.label, v if isinstance(v, bytes) else str(v)) for i, v in zip(items, values, strict=True)}


def test_a_folder_gives_ids_labels_and_counts_what_it_ignores(tmp_path):
    extras = {"loose.JPG": PNG, "red/deep/9f3a": PNG, "LICENSE": b"words " * 9, "a.txt": b"", ".cache/x.png": PNG}
    write_folder(tmp_path / "[set] {1}", IMAGES | extras)
    expected = {name: (name.split("/")[0], data) for name, data in IMAGES.items()}
    assert contents(tmp_path / "[set] {1}") == expected | {"loose.JPG": (None, PNG), "red/deep/9f3a": ("red", PNG)}
    assert discover(str(tmp_path / "[set] {1}")).ignored == 3


def test_links_are_followed_without_looping_and_a_broken_one_is_a_failure(tmp_path):
    root = write_folder(tmp_path / "set", {"a/1.png": PNG})
    (root / "b").symlink_to(write_folder(tmp_path / "elsewhere", {"2.png": OTHER}))
    (root / "a/loop").symlink_to(root)
    (root / "a/gone.png").symlink_to(tmp_path / "nothing")
    os.mkfifo(root / "a/pipe.png")
    found = contents(root)
    assert list(found) == ["a/1.png", "a/gone.png", "a/pipe.png", "b/2.png"]
    assert found["b/2.png"] == ("b", OTHER)
    assert found["a/gone.png"][1].startswith("no such file")


@pytest.mark.parametrize(("time", "alike"), [(1_700_000_000_123_456_789, True), (1_700_000_000 * 10**9, False)])
def test_a_moved_file_is_recognised_only_by_a_precise_time(tmp_path, time, alike):
    for name in "ab":
        os.utime(write_folder(tmp_path / name, {"1.png": PNG}) / "1.png", ns=(time, time))
    first, second = (indexes(tmp_path / name)[0].items["stamp"] for name in "ab")
    assert (first == second) == alike


def test_a_name_that_is_not_utf8_is_still_read(tmp_path):
    write_folder(tmp_path, {os.fsdecode(b"caf\xe9/1.png"): PNG})
    assert contents(tmp_path) == {"caf\\xe9/1.png": ("caf\\xe9", PNG)}


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [
        ("*/000.png", ["blue/000.png", "green/000.png", "red/000.png"]),
        ("**/001.png", ["blue/001.png", "green/001.png", "red/001.png"]),
        ("{red,blue}", ["blue/000.png", "blue/001.png", "red/000.png", "red/001.png"]),
        ("gr*", ["green/000.png", "green/001.png"]),
        ("red/{000..001}.png", ["000.png", "001.png"]),
        ("red/000.png", ["000.png"]),
    ],
)
def test_globs_and_braces(tmp_path, pattern, ids):
    assert list(contents(write_folder(tmp_path, IMAGES) / pattern)) == ids


@pytest.mark.parametrize(
    ("source", "message"),
    [("nope", "no such file"), ("*.tar", "nothing matches"), ("red/{000..002}.png", "002.png"), ("empty", "no images")],
)
def test_a_wrong_path_is_named(tmp_path, source, message):
    write_folder(tmp_path, IMAGES | {"empty/notes.txt": b"x"})
    with pytest.raises(InputError, match=message):
        discover(str(tmp_path / source))


def test_a_mixed_folder_says_what_it_left_out_and_never_reads_the_output(tmp_path):
    write_tar(tmp_path / "0.tar", IMAGES)
    write_parquet(tmp_path / "0.parquet", {"caption": ["a"]})
    write_folder(tmp_path, {"preview.png": PNG, "out/big.png": PNG * 99})
    found = discover(str(tmp_path), output=str(tmp_path / "out"))
    assert (found.kind, found.ignored) == ("tar", 2)
    assert "preview.png" in found.notes[0]


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_no_image_is_lost_to_member_names_or_order(tmp_path, name):
    members = [
        ("b.cls", b"2\n"),
        ("./a.jpg", PNG),
        ("v1.2.png", OTHER),
        ("b.left.png", PNG),
        ("b.right.PNG", OTHER),
        ("a.jpg", OTHER),
        ("d/" + "long" * 40, PNG),
        ("._a.jpg", b"litter"),
        ("a.json", b"{}"),
        ("v1.2.cls", b"3"),
        ("a.cls", b"1"),
    ]
    assert contents(write_tar(tmp_path / name, members)) == {
        f"{name}/a.jpg": ("1", PNG),
        f"{name}/v1.2.png": ("3", OTHER),
        f"{name}/b.left.png": ("2", PNG),
        f"{name}/b.right.PNG": ("2", OTHER),
        f"{name}/a.jpg#2": ("1", OTHER),
        f"{name}/d/{'long' * 40}": (None, PNG),
    }


def test_links_inside_a_tar_and_concatenated_tars(tmp_path):
    root = write_folder(tmp_path / "set", {"a/2.png": PNG})
    (root / "a/1.png").symlink_to("2.png")
    (root / "a/3.png").hardlink_to(root / "a/2.png")
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        tar.add(root / "a", "a")
    with (tmp_path / "s.tar").open("ab") as file:
        file.write(write_tar(tmp_path / "more", {"a/4.png": PNG}).read_bytes())
    assert contents(tmp_path / "s.tar") == {f"s.tar/a/{n}.png": ("a", PNG) for n in (1, 2, 3, 4)}


def test_a_tar_cut_anywhere_keeps_its_whole_images_and_is_reported(tmp_path):
    path = write_tar(tmp_path / "s.tar", IMAGES)
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        ends = {member.name: member.offset_data + member.size for member in tar}
    for cut in sorted({*range(0, max(ends.values()) + 512, 128), *ends.values(), *(end - 1 for end in ends.values())}):
        path.write_bytes(whole[:cut])
        found = contents(path)
        assert found.pop("s.tar")[1].startswith("incomplete tar"), cut
        good = {id_: data for id_, (_, data) in found.items() if isinstance(data, bytes)}
        assert good == {f"s.tar/{name}": IMAGES[name] for name, end in ends.items() if end <= cut}, cut


def test_a_damaged_header_costs_one_image_and_a_cut_gzip_keeps_its_start(tmp_path):
    path = write_tar(tmp_path / "s.tar", IMAGES)
    path.write_bytes(path.read_bytes().replace(b"green/000.png", b"green/XXX.png"))
    found = contents(path)
    assert "damaged header" in found.pop("s.tar")[1]
    assert set(found) == {f"s.tar/{name}" for name in IMAGES} - {"s.tar/green/000.png"}

    path = write_tar(tmp_path / "s.tgz", colours(20))
    path.write_bytes(path.read_bytes()[:-20_000])
    found = contents(path)
    assert found["s.tgz/red/000.png"] == ("red", PNG)
    assert found["s.tgz"][1].startswith("incomplete tar")


def test_parquet_images_in_each_layout(tmp_path):
    struct = [{"bytes": PNG, "path": "x.png"}, {"bytes": OTHER, "path": "x.png"}, {"bytes": None, "path": None}]
    names = {"info": {"features": {"label": {"names": ["cat", "dog"]}}}}
    table = pa.table({"image": struct, "label": [0, 1, -1]}).replace_schema_metadata({"huggingface": json.dumps(names)})
    pq.write_table(table, tmp_path / "hub.parquet", row_group_size=2)
    write_parquet(tmp_path / "plain.parquet", {"ID": [7], "Photo": pa.array([PNG], pa.large_binary())})
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "hub.parquet").read_bytes()[:-9])
    found = contents(tmp_path)
    assert found.pop("cut.parquet")[1].startswith("damaged Parquet file")
    assert found == {
        "hub.parquet/x.png": ("0", PNG),
        "hub.parquet/x.png#2": ("1", OTHER),
        "hub.parquet/2": (None, "the row holds no image bytes"),
        "7": (None, PNG),
    }
    assert indexes(tmp_path)[1].names == {"0": "cat", "1": "dog"}


def spoil_row_group(path, group, column):
    start = pq.read_metadata(path).row_group(group).column(column).data_page_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 40)


def test_a_damaged_row_group_costs_only_its_own_images(tmp_path):
    path = write_parquet(
        tmp_path / "s.parquet", {"image": list(IMAGES.values())}, row_group_size=2, use_dictionary=False
    )
    spoil_row_group(path, 1, 0)
    assert [isinstance(data, bytes) for _, data in contents(path).values()] == [True, True, False, False, True, True]


@pytest.mark.parametrize("column", [1, 2], ids=["ids", "labels"])
def test_damage_among_ids_or_labels_costs_only_its_own_images(tmp_path, column):
    columns = {"image": list(IMAGES.values()), "id": list("abcdef"), "label": list("uvwxyz")}
    spoil_row_group(write_parquet(tmp_path / "s.parquet", columns, row_group_size=2, use_dictionary=False), 1, column)
    found = contents(tmp_path)
    assert all(found.pop(f"s.parquet/{row}")[1].startswith("damaged Parquet file") for row in (2, 3))
    assert found == {columns["id"][row]: (columns["label"][row], columns["image"][row]) for row in (0, 1, 4, 5)}
    assert indexes(tmp_path)[0].incomplete == ["s.parquet"]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([b"\xfe" * 16], pa.uuid()), "fefefefe-fefe-fefe-fefe-fefefefefefe"),
        (pa.array([b"\xff\x00"], pa.binary(2)), "ff00"),
        (pa.array([b"caf\xc3\xa9"]), "café"),
        (pa.array([0]), "0"),
    ],
)
def test_ids_of_any_type_and_lists_of_tags_cost_no_row(tmp_path, ids, expected):
    others = {"id": ids, "labels": [[1, 2]], "class": ["cat"]}
    assert contents(write_parquet(tmp_path / "i.parquet", others | {"image": [PNG]})) == {expected: ("cat", PNG)}
    batch, _ = read_embeddings(write_parquet(tmp_path / "e.parquet", others | {"embedding": [[1.0]]}))
    assert (list(batch.ids), list(batch.labels)) == ([expected], ["cat"])


def read_embeddings(source, **choices):
    pieces = list(replace(discover(str(source)).embeddings.files, **choices).read())
    return Batch.concatenate([batch for batch, _ in pieces]), dict(f for _, failures in pieces for f in failures)


@pytest.mark.parametrize("kind", [pa.list_(pa.float16()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 2)])
def test_embeddings_of_any_list_type(tmp_path, kind):
    column = pa.array([[1.0, 2.0], [0.5, -1.0]]).cast(kind)
    batch, failures = read_embeddings(
        write_parquet(tmp_path / "e.parquet", {"Embedding": column, "label": [3.0, None]})
    )
    assert (batch.features.tolist(), failures) == ([[1, 2], [0.5, -1]], {})
    assert (list(batch.ids), list(batch.labels)) == (["e.parquet/0", "e.parquet/1"], ["3", ""])


def test_unusable_embeddings_are_failures_and_never_rows(tmp_path):
    vectors = [None, [1.0, 2.0], [np.nan, 1.0], [1.0], [0.0, 0.0], [1e300, 1.0], [1.0, None], [3.0, 4.0]]
    batch, failures = read_embeddings(
        write_parquet(tmp_path / "e.parquet", {"id": list("abcdefgh"), "embedding": vectors})
    )
    assert (list(batch.ids), batch.features.tolist()) == (["b", "h"], [[1, 2], [3, 4]])
    assert (sorted(failures), failures["d"]) == (list("acdefg"), "wrong embedding length: 1, not 2")


@pytest.mark.parametrize(("column", "prefix"), [(0, "a.parquet/"), (2, "0-")], ids=["ids", "vectors"])
def test_damage_among_embeddings_costs_only_its_own_rows(tmp_path, column, prefix):
    path = write_embeddings(tmp_path / "a.parquet", blobs(30), row_group_size=10, use_dictionary=False)
    spoil_row_group(path, 1, column)
    (tmp_path / "0.parquet").write_bytes(b"PAR1")
    batch, failures = read_embeddings(tmp_path)
    assert (len(batch), list(failures)) == (20, [f"{prefix}{row}" for row in range(10, 20)])
    assert [name for name, _ in discover(str(tmp_path)).embeddings.damaged] == ["0.parquet"]


def test_rows_that_are_not_wanted_are_neither_read_nor_failures(tmp_path):
    rows = blobs(30)
    spoil_row_group(write_embeddings(tmp_path / "a.parquet", rows, row_group_size=10, use_dictionary=False), 1, 2)
    batch, failures = read_embeddings(tmp_path, only_ids=frozenset({"0-3", "0-29"}))
    assert (batch.features.tolist(), failures) == (rows.features[[3, 29]].tolist(), {})
    batch, failures = read_embeddings(tmp_path, keep=frozenset({"c1"}))
    assert list(failures) == list(rows[10:20].ids[rows.labels[10:20] == "c1"])
    assert {*batch.ids, *failures} == set(rows.ids[rows.labels == "c1"])


@pytest.mark.parametrize("wanted", [[0], [3, 4], [5, 21], [29]])
def test_wanted_rows_are_found_in_any_batch_of_a_row_group(tmp_path, wanted):
    write_embeddings(tmp_path / "a.parquet", rows := blobs(30))
    batch, failures = read_embeddings(tmp_path, only_ids=frozenset(rows.ids[wanted]), batch_rows=4)
    assert (batch.features.tolist(), failures) == (rows.features[wanted].tolist(), {})


@pytest.mark.parametrize("seed", range(80))
def test_whatever_bytes_are_spoiled_every_embedding_is_right_or_a_failure(tmp_path, seed):
    rows, random = blobs(60), np.random.default_rng(seed)
    pages = {"data_page_size": 1, "write_batch_size": 4, "use_dictionary": False} if seed >= 40 else {}
    path = write_embeddings(tmp_path / "a.parquet", rows, row_group_size=20, write_page_checksum=True, **pages)
    spoiled = np.frombuffer(path.read_bytes(), np.uint8).copy()
    start = random.integers(4, len(spoiled) - pq.read_metadata(path).serialized_size - 40)
    spoiled[start : start + 32] = random.integers(256, size=32) * (seed % 2)
    path.write_bytes(spoiled.tobytes())
    batch, failures = read_embeddings(path, batch_rows=3 if pages else 100)
    assert len(batch) + len(failures) == 60
    assert len(batch) >= 20
    np.testing.assert_array_equal(batch.features, rows.features[np.isin(rows.ids, batch.ids)])


def test_a_long_listing_is_built_in_slices_and_files_with_no_suffix_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_BATCH_ROWS", 4)
    files = {f"{n:02}" + ".png" * (n % 2): PNG if n % 3 else b"not an image at all" for n in range(20)}
    expected = [name for name, data in files.items() if name.endswith(".png") or data == PNG]
    assert list(contents(write_folder(tmp_path, files))) == expected
    assert list(contents(f"local://{tmp_path}")) == expected
    (tmp_path / "list.txt").write_text("\n".join(expected))
    assert contents(f"local://{tmp_path}/list.txt") == contents(tmp_path / "list.txt")


@pytest.mark.parametrize(
    "saved",
    [
        "path,label\ncafé/a b.png,1\nc.png,2\n".encode(),
        "sep=;\r\nPhotos, spring\r\n\r\nLabel;File Path;\r\n1;café\\a b.png;\r\n;;\r\n2; c.png ;\r\n".encode("cp1252"),
        '"PATH"\t"LABEL"\r\n"café/a b.png"\t"1"\r\n./c.png\t2\r\n'.encode("utf-16"),
        "café/a b.png 1\n\nc.png 2\nc.png 2".encode("utf-8-sig"),
        "café/a b.png,1\rc.png,2\r".encode(),
    ],
    ids=["clean", "excel", "unicode text", "openood", "no header"],
)
def test_a_file_list_reads_alike_however_it_was_saved(tmp_path, saved):
    write_folder(tmp_path, {"café/a b.png": PNG, "c.png": OTHER, "list.csv": saved})
    assert contents(tmp_path / "list.csv") == {"café/a b.png": ("1", PNG), "c.png": ("2", OTHER)}


def test_a_list_may_start_elsewhere_and_name_missing_files(tmp_path):
    write_folder(tmp_path, {"images/a.png": PNG, "list.txt": b"a.png -1\nb.png -1\n"})
    with pytest.raises(InputError, match="--list-root"):
        discover(str(tmp_path / "list.txt"))
    found = contents(tmp_path / "list.txt", list_root=str(tmp_path / "images"))
    assert found == {"a.png": (None, PNG), "b.png": (None, f"no such file: {tmp_path}/images/b.png")}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"path,label\na.png,1\na.png,2\n", "twice"),
        (b"path,label\na,b.png,1\n", "line 2: more cells"),
        (b'path,label\n"a.png,1\nb.png,2\n', "line 3"),
        (b"PK\3\4\0\0\x81\x90", "not a text file"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, saved, message):
    with pytest.raises(InputError, match=message):
        discover(str(write_folder(tmp_path, {"a.png": PNG, "list.csv": saved}) / "list.csv"))
