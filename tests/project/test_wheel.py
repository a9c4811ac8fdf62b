import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = {
    "zoo": "zoo",
    "callbacks": "zoo/callbacks",
    "datamodules": "zoo/datamodules",
    "configs": "zoo/configs",
}


def test_the_wheel_holds_exactly_the_source_tree(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    expected = {
        f"{package}/{path.relative_to(folder).as_posix()}"
        for folder, package in FOLDERS.items()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }

    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], check=True, capture_output=True
    )

    (wheel,) = Path("dist").glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    assert "zoo/datamodules/data/CREDITS.md" in expected
