import numpy as np
import pytest
from PIL import Image

import timl_jax as timl
from tests.helpers import refuses

CLEAN = "file,label\n001.png,cat\n002.png,grey héron\n003.png,cat\n004.png,dog\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (root := tmp_path_factory.mktemp("table")).joinpath("images").mkdir()
    for row in range(1, 5):
        Image.new("L", (4, 4), row).save(root / "images" / f"{row:03}.png")
    return root


@pytest.fixture
def read(folder):
    def read(content, **options):
        (folder / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return timl.data.read_table(folder / "labels.csv", **options)

    return read


def table(*cells, heading="label", delimiter=","):
    return "\n".join([f"file{delimiter}{heading}", *(f"00{row}{delimiter}{cell}" for row, cell in enumerate(cells, 1))])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("\n", "\r"),
        "My birds,,\nExported,today,\n,,\n" + CLEAN.replace("\n", ",\n,,\n"),
        CLEAN.split("\n", 1)[1],
        CLEAN.replace(".png", ""),
        CLEAN.replace(".png", "").replace("00", ""),
        CLEAN.replace("00", "images\\00").replace("png", "PNG"),
        CLEAN.replace("00", "C:\\Users\\me\\images\\00"),
        CLEAN.replace(",", " , ").replace("3.png , cat", '3.png, "Cat"').replace("label", "Species ") + "001.png,cat",
        CLEAN.replace("00", "/content/pics/00").replace("3.png,cat", "3.png,\uff43at."),
        ",id,label,fold\n2,1,cat,0\n3,2,grey héron,0\n4,3,cat,1\n5,4,dog,1",
        CLEAN.replace("é", "e\u0301") + CLEAN,
        ",class,notes,Image ID\n1,cat,,001\n2,grey héron,far,002\n3,cat,,003\n4,dog,,004",
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, folder, content):
    data = read(content).train
    assert (data.task, data.class_names) == ("classification", ("cat", "dog", "grey héron"))
    assert (data.labels.tolist(), data.images[:, 0, 0, 0].tolist()) == ([0, 2, 0, 1], [1, 2, 3, 4])
    assert data.paths[1] == folder / "images" / "002.png"


@pytest.mark.parametrize(
    "content",
    [
        table("a;b", "b", "c; a", "a"),
        table("a|b", "b", "c|a", "a"),
        table("a b", "b", "c a", "a"),
        table('"a, b"', "b", '"c,a"', "a"),
        table("\"['a', 'b']\"", "['b']", "\"['c', 'a']\"", "['a']"),
        table("['a' 'b']", "['b']", "\"('c', 'a')\"", "[a]"),
        table("1,1,0", "0,1,0", "TRUE,FALSE,TRUE", "yes,no,0", heading="a,b,c"),
    ],
)
def test_several_classes(read, content):
    data = read(content).train
    assert (data.task, data.class_names) == ("multi_label", ("a", "b", "c"))
    assert data.labels.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    "content",
    [
        table("1370.5", "-2", "2.5e2", "0.125"),
        table('"1,370.5"', "\u22122", "250", ".125"),
        table("1.370,5", "-2", "2,5E+02", "0,125", delimiter=";"),
        table("1\u00a0370,5", "-2", "250", "0,125", delimiter="\t"),
    ],
)
def test_numbers(read, content):
    data = read(content).train
    assert (data.task, data.labels.tolist()) == ("regression", [[1370.5], [-2], [250], [0.125]])


def test_what_the_labels_are_taken_for(read, folder):
    assert read(table(1, 0, 2, 1)).train.labels.tolist() == [1, 0, 2, 1]
    assert read(table(250, 371, 490, 402)).train.task == "regression"
    assert read(table(10, 9, 10, 100, heading="class id")).train.class_names == ("9", "10", "100")
    assert read(table("hot dog", "dog", "A", "a")).train.num_classes == 4
    assert read(table("1,0", "0,1", "0,1", heading="x,y")).train.labels.tolist() == [0, 1, 1]
    assert read(table("1,.5", "0,2", heading="x,y"), label=["y", "x"]).train.labels.tolist() == [[0.5, 1], [2, 0]]
    assert read(table("a", "", "b") + "\n001,b", task="multi_label").train.labels.tolist() == [[1, 1], [0, 0], [0, 1]]
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").train.class_names[2] == "grey héron"
    data = read(table("7,1,0,no", "7,0,1,no", "8,0,1,yes", heading="patient_id,ill,fold,is_valid"))
    assert (data.train.labels.tolist(), data.validation.labels.tolist()) == ([1, 0], [0])
    assert read(table("a,train", "b,train", ",test", heading="kind,dataset")).test is None
    assert read(table("b;c", "c")).train.with_class_order(["c", "a", "b"]).labels.tolist() == [[1, 0, 1], [1, 0, 0]]
    read(table("a,test", "b,train", "a,Train", "b,val", heading="kind,split"))
    assert [each.images[:, 0, 0, 0].tolist() for each in timl.data.load(folder)] == [[2, 3], [4], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("003", "007"), "row 4: there is no image '007.png'"),
        (table("a", "b").replace("001", "lost"), "row 2: there is no image 'lost'"),
        ("lost,a\n002,b\n003,a", "row 1: there is no image 'lost'"),
        (CLEAN.replace("003", "other/003"), "row 4: there is no image"),
        ("\n" + CLEAN.replace("dog", " "), "row 6: its label is empty"),
        (table(1.5, "#N/A", 2), "row 3: its label is '#N/A'"),
        (table("12 kg", "13 kg", "9 kg"), "row 2: '12 kg' is not a plain number"),
        (table("1.370", "950", delimiter=";"), "row 2: cannot tell whether the mark in '1.370'"),
        (table(1, 2, 3, 2, heading="count"), "classes, or amounts"),
        (table("red fox", "red deer", "grey fox", "grey deer"), "one class each, or several"),
        (table("a", "a,b"), "row 3: it has 3 cells, and the header 2"),
        (CLEAN + "001.png,dog", "row 6: 001.png has another label in row 2"),
        (table("a,x", "b,y", heading="kind,place"), "name the labels' column"),
        (table("a,train", "b,later", heading="kind,split"), "row 3: its split is 'later'"),
        (CLEAN.replace("00", "photo"), "such as 'photo1.png', names an image"),
        (CLEAN.encode("cp1252"), "line 3: it is not utf-8 text"),
        (table('a,"big one', "b,", "a,", heading="label,notes"), "row 2: a quotation mark is not closed"),
        (table('"[1.5, 2]"', '"[0.5, 1]"'), "give each number a column"),
        ("", "is empty"),
    ],
)
def test_mistakes_are_named_by_their_row(read, content, message):
    with refuses(message):
        read(content)


def test_a_name_in_two_folders_is_never_guessed(tmp_path):
    for level, name in enumerate(["train", "test"]):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4), level).save(tmp_path / name / "001.png")
    for name in ("test.csv", "all.csv"):
        (tmp_path / name).write_text(table("a"))
    assert timl.data.load(tmp_path / "test.csv").train.images.all()
    assert not timl.data.read_table(tmp_path / "all.csv", images=tmp_path / "train").train.images.any()
    with refuses("row 2: '001' may be"):
        timl.data.load(tmp_path / "all.csv")
    Image.new("L", (4, 4)).save(tmp_path / "test" / "002.png")
    (tmp_path / "train.csv").write_text(table("a", "b"))
    with refuses("train.csv, row 3: there is no image '002'"):
        timl.data.load(tmp_path)


def test_paths_follow_indexing_and_splits(read):
    data = read(CLEAN).train
    for part in (data[::-1], data[[2, 0]], data[np.arange(4) > 1], *data.split(0.3)):
        assert [int(path.stem) for path in part.paths] == part.images[:, 0, 0, 0].tolist() != []
