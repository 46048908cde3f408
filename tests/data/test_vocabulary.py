import pytest

from gric_ray import InputError, Settings
from gric_ray.data.vocabulary import wordnet
from gric_ray.data.vocabulary.class_lists import PRESETS, preset
from gric_ray.data.vocabulary.classes import Vocabulary
from tests.support.data import SHARED, needs_shared


def prompts(labels, names=None, **settings):
    vocabulary = Vocabulary(Settings(**settings))
    kept = vocabulary.kept("id", labels, names) or labels
    vocabulary.check("id", kept, names)
    return {
        prompt.label: prompt.informative.removeprefix("a photo of a ")
        for prompt in vocabulary.prompts(kept, names or {})
    }


@pytest.fixture
def saved(tmp_path):
    def save(contents):
        (tmp_path / "classes.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tmp_path / "classes.csv"

    return save


@pytest.mark.parametrize(
    "contents",
    [
        "label,name,superclass\nA,crème brûlée,dessert\nB,zebra,\n",
        "My classes\r\n\r\nSuper Class;NAME;Label\r\ndessert;crème brûlée;A\r\n;;\r\n; zebra ;B\r\n".encode("cp1252"),
        'label\tname\tsuperclass\r\na\t"crème brûlée"\tdessert\r\nb\tzebra'.encode("utf-16"),
        '"label", "name", "superclass"\n"A" , "crème brûlée", "dessert"\nB,zebra,,\n'.encode("utf-8-sig"),
        "```csv\nlabel,name,superclass\nA,crème brûlée,dessert\nB,zebra,\n```\n",
    ],
    ids=["clean", "excel", "unicode text", "typed", "pasted"],
)
def test_a_class_table_reads_alike_however_it_was_saved(saved, contents):
    assert prompts({"A", "B"}, classes=saved(contents)) == {"A": "crème brûlée, a type of dessert", "B": "zebra"}


def test_labels_give_names_and_wordnet_gives_superclasses_only_where_the_sense_is_clear():
    assert prompts({"Zebra", "crane", "012.Fire_Engine", "n01631663", "n02099601-golden_retriever", "GoldenThing"}) == {
        "Zebra": "zebra, a type of equine",
        "crane": "crane",
        "012.Fire_Engine": "fire engine, a type of truck",
        "n01631663": "eft, a type of newt",
        "n02099601-golden_retriever": "golden retriever, a type of retriever",
        "GoldenThing": "golden thing",
    }


def test_numbers_are_named_by_a_list_or_by_their_files_or_not_at_all(saved):
    assert prompts({"0", "1"}) == {}
    assert prompts({"0", "1"}, {"0": "crane", "1": "Big_Thing"}) == {"0": "crane", "1": "big thing"}
    assert prompts({"0", "2"}, classes=saved("crane\r\nwidgit\r\n\r\ncrane\r\n")) == {
        "0": "crane",
        "1": "widgit",
        "2": "crane",
    }


def test_numbers_are_never_matched_by_an_order_that_means_nothing(saved, tmp_path):
    table = saved("label,name\nA,widgit\nB,crane\n")
    assert prompts({"0", "1"}, {"0": "B", "1": "A"}, classes=table) == {"0": "crane", "1": "widgit"}
    with pytest.raises(InputError, match="unknown label"):
        prompts({"0", "1"}, classes=table)
    (tmp_path / "keep.txt").write_text("crane")
    assert prompts({"0", "1"}, classes=saved("widgit\ncrane"), keep_classes=tmp_path / "keep.txt") == {"1": "crane"}
    with pytest.raises(InputError, match="no label of the set id"):
        prompts({"0", "1"}, keep_classes=tmp_path / "keep.txt")


def test_a_class_that_looks_like_a_heading_does_not_pass_unremarked(saved):
    assert "read as a heading" in Vocabulary(Settings(classes=saved("button\nlabel\nzipper\n"))).notes[0]


def test_names_serve_unlabelled_images_and_templates_can_be_set(saved):
    found = prompts(
        set(), classes=saved("zebra\ncrane"), template="{name}!", informative_template="{superclass}: {name}"
    )
    assert found == {"zebra": "equine: zebra", "crane": "crane!"}


def test_a_title_above_a_numbered_list_does_not_pass_unremarked(saved):
    vocabulary = Vocabulary(Settings(classes=saved("My animals\ncat\ndog\n")))
    vocabulary.prompts({"0", "1"}, {})
    assert "title line" in vocabulary.notes[0]


def test_presets_name_and_keep_their_classes_by_synset_or_by_number():
    assert [len(set(preset(name))) for name in PRESETS] == [1000, 10, 20, 100]
    assert all(map(wordnet.by_id, preset("imagenet-1k")))
    by_synset = prompts(set(preset("imagenet-1k")), classes="imagenet-20")
    by_number = prompts(set(map(str, range(1000))), classes="imagenet-20")
    assert len(by_synset) == 20
    assert sorted(by_synset.values()) == sorted(by_number.values())
    assert by_synset["n02391049"] == by_number["340"] == "zebra, a type of equine"


@needs_shared
def test_a_users_list_keeps_only_its_classes():
    path = SHARED / "data/class_lists/mcm_imagenet100.txt"
    assert set(prompts(set(preset("imagenet-1k")), classes="imagenet-1k", keep_classes=path)) == set(
        path.read_text().split()
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("label\nA\n", "unknown label in the set id: 'B'"),
        ("label,name\nA,x\nA,y\nB,z\n", "'A' twice"),
        ("label,name\nA,x\n,y\n", "no label"),
        ("label,name\nA,tench, tinca\nB,y\n", "line 2"),
        ("label,name,name\nA,x,y\n", "two columns"),
        ("\n\n", "no classes"),
    ],
)
def test_a_bad_class_list_is_named(saved, contents, message):
    with pytest.raises(InputError, match=message):
        prompts({"A", "B"}, classes=saved(contents))


def test_the_lexicon_can_be_replaced_or_dropped(saved):
    assert len(set(Vocabulary(Settings()).lexicon)) == 4000
    assert Vocabulary(Settings(lexicon=saved('ship\r\n\r\n"sea, calm"\r\nship'))).lexicon == ["ship", "sea, calm"]
    assert Vocabulary(Settings(lexicon="none")).lexicon == []
