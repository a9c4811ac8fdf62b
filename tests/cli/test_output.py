"""No verb writes over what it reads, and a file is written whole."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from zoo import configs
from zoo.output import whole_file

COMPARE = "compare sklearn.dummy.DummyClassifier --data.target status --data.path rows.csv"


def contents():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("line", "source", "output"),
    [
        ("predict --ckpt_path best.ckpt --data.path rows.csv --output", "rows.csv", "out.csv"),
        ("predict --ckpt_path best.ckpt --config extra.json --output", "extra.json", "out.csv"),
        ("predict --ckpt_path best.ckpt --data data.json --output", "data.json", "out.csv"),
        ("show best.ckpt --output", "{run}/../../loans.csv", "out.txt"),
        ("show best.ckpt --data.path rows.csv --output", "rows.csv", "out.txt"),
        ("export best.ckpt --output", "best.ckpt", "out.onnx"),
        (f"{COMPARE} --output", "rows.csv", "out.md"),
        (f"{COMPARE} --data.test_path more.csv --output", "more.csv", "out.md"),
        (f"{COMPARE} --config extra.json --output", "extra.json", "out.json"),
        ("compare model.json --data IrisDataModule --output", "model.json", "out.json"),
        ("reproduce study.yaml --output", "study.yaml", "out.md"),
        ("reproduce study.yaml --journal", "study.yaml", "out.jsonl"),
        ("reproduce study.yaml --journal fits.jsonl --output", "fits.jsonl", "out.json"),
    ],
)
def test_no_verb_writes_over_an_input_under_any_name(zoo, trained, loans, line, source, output):
    shutil.copy(trained / "best.ckpt", ".")
    shutil.copy(Path(configs.__file__).parent / "studies/gain.yaml", "study.yaml")
    loans().to_csv("rows.csv", index=False)
    loans(20, seed=1).to_csv("more.csv", index=False)
    Path("extra.json").write_text('{"trainer": {"devices": 1}}')
    Path("data.json").write_text('{"init_args": {"path": "rows.csv"}}')
    Path("model.json").write_text(json.dumps({"class_path": "sklearn.svm.SVC"}))
    Path("fits.jsonl").touch()
    source = source.format(run=trained)
    Path(output).symlink_to(source)
    os.link(source, f"hard-{output}")
    before = contents()
    for name in (f"absent/../{output}", f"hard-{output}"):
        assert "would replace the input" in zoo.error(f"{line} {name}")
    assert contents() == before


def test_a_journal_is_neither_another_file_nor_the_output(zoo):
    Path("rows.csv").write_text("1\n2\n")
    assert "is not a journal" in zoo.error("reproduce gain --journal rows.csv")
    assert "both name" in zoo.error("reproduce gain --journal new.json --output ./new.json")
    assert contents() == {Path("rows.csv"): b"1\n2\n"}


def test_a_replaced_file_stays_private_a_link_stays_a_link_and_a_pipe_a_pipe():
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    with whole_file("link.csv") as file:
        file.write(b"new")
    assert Path("link.csv").is_symlink() and Path("private.csv").read_text() == "new"
    assert stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with whole_file("pipe") as file:
        file.write(b"piped")
    assert Path("pipe").is_fifo() and os.read(reader, 9) == b"piped"
    os.close(reader)
    with pytest.raises(OSError, match=r"'\w+\.n+'"), whole_file(f"a.{'n' * 250}"):
        pass
