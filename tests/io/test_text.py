import pytest

from gric_ray.io import text

ASCII = "train/cat/0.jpg\n" * 20


@pytest.mark.parametrize(
    ("contents", "encoding"),
    [
        pytest.param(ASCII + "café.jpg\n", "cp1252", id="the first accent is past the first block"),
        pytest.param("café/0.jpg\n" * 5 + "café/1.jpg\n", "utf-8", id="a block ends inside a character"),
        pytest.param(ASCII + "café.jpg\n", "utf-16", id="only the first block has the mark"),
        pytest.param("café.jpg\nlat\udce9.jpg\n", "utf-8-sig", id="an export has a name that is not UTF-8"),
    ],
)
def test_the_encoding_is_found_from_one_block(tmp_path, monkeypatch, contents, encoding):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 64)
    (tmp_path / "list.txt").write_bytes(contents.encode(encoding, "surrogateescape"))
    assert "".join(text.Text.at(str(tmp_path / "list.txt"))) == contents


@pytest.mark.parametrize("folder", ["猫", "ねこ", "кот", "قطة", "chât"])
def test_valid_utf8_is_read_as_such_however_little_it_looks_like_prose(tmp_path, folder):
    contents = "".join(f"{folder}/{number}.jpg 1\n" for number in range(50))
    (tmp_path / "list.txt").write_text(contents, "utf-8")
    assert "".join(text.Text.at(str(tmp_path / "list.txt"))) == contents
