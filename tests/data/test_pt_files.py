"""The reader of `.pt` files gives what `torch.load` gives, and gives a crafted file nothing to work with."""

import pickle
import zipfile

import pytest
import torch

from llm.data.prepare.pt_files import read_pt
from llm.errors import UserError
from tests.hooks import Bomb

GRID = torch.arange(60).reshape(6, 10)
TENSORS = {
    **{str(dtype): GRID.to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)},
    **{str(dtype): GRID.to(dtype) for dtype in (torch.uint16, torch.uint32, torch.uint64)},
    "transposed": GRID.T,
    "sliced": GRID[2:, 1::3],
    "expanded": GRID[0].expand(3, 10),
    "scalar": GRID[5, 9],
    "empty": torch.empty(0, dtype=torch.int64),
    "parameter": torch.nn.Parameter(GRID, requires_grad=False),
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("name", TENSORS)
def test_a_saved_tensor_is_read_back(tmp_path, name, zipped):
    torch.save(TENSORS[name], tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert read_pt(str(tmp_path / "a.pt"), "a.pt").tolist() == TENSORS[name].tolist()


def edited(folder, member, edit, compression=zipfile.ZIP_STORED):
    """The path of a saved tensor with one member of its archive edited."""
    torch.save(GRID, folder / "a.pt")
    with zipfile.ZipFile(folder / "a.pt") as source, zipfile.ZipFile(folder / "b.pt", "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, edit(source.read(name)) if name == f"a/{member}" else source.read(name))
    return str(folder / "b.pt")


def test_an_archive_that_was_compressed_afterwards_is_read(tmp_path):
    assert read_pt(edited(tmp_path, "data.pkl", bytes, zipfile.ZIP_DEFLATED), "b.pt").tolist() == GRID.tolist()


def test_the_recorded_byte_order_is_followed(tmp_path):
    path = edited(tmp_path, "byteorder", lambda _: b"big")
    assert read_pt(path, "b.pt").tolist() == torch.load(path, weights_only=True).tolist() != GRID.tolist()


@pytest.mark.parametrize(
    ("member", "edit"),
    [
        ("data/0", lambda data: data[:-8]),
        ("data.pkl", lambda data: data.replace(b"K\x06K\x0a", b"K\x07K\x0a")),
        ("data.pkl", lambda data: data.replace(b"K\x0aK\x01", b"J\xf6\xff\xff\xffK\x01")),
        ("data.pkl", lambda data: data.removesuffix(b".") + b"K\x00K\x01s."),
        ("data.pkl", lambda data: data[:20]),
    ],
    ids=["short storage", "seven rows of six", "negative stride", "writes into the tensor", "cut short"],
)
def test_a_tensor_that_is_not_what_it_says_is_refused(tmp_path, member, edit):
    with pytest.raises(UserError, match="is damaged"):
        read_pt(edited(tmp_path, member, edit), "b.pt")


def test_no_code_in_the_file_runs(tmp_path):
    bomb = Bomb(str(tmp_path / "ran"))
    torch.save(bomb, tmp_path / "zip.pt")
    torch.save(bomb, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(bomb))
    for name in ("zip.pt", "legacy.pt", "bare.pt"):
        with pytest.raises(UserError, match="pickled objects"):
            read_pt(str(tmp_path / name), name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_only_integers_are_token_ids(tmp_path, dtype):
    torch.save(GRID.to(dtype), tmp_path / "a.pt")
    with pytest.raises(UserError, match=f"integers, and holds {str(dtype).removeprefix('torch.')}"):
        read_pt(str(tmp_path / "a.pt"), "a.pt")
