"""Tensors that were saved under one random layout load under another. One process plays each rank in turn."""

import contextlib
import json
import math
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from llm.checkpoint import tensors as stored


@st.composite
def cases(draw):
    """Full tensors, and two layouts: each a mesh's shape, and for each tensor the dimension that each axis cuts."""
    shapes = draw(st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3), min_size=1, max_size=4))
    full = {}
    for number, shape in enumerate(shapes):
        dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.int64]))
        name = f"{draw(st.sampled_from(['model', 'optimizer']))}/{number}"
        full[name] = (1 + number + torch.arange(math.prod(shape))).view(shape).to(dtype)

    def layout():
        mesh_shape = draw(st.sampled_from([(1,), (2,), (3,), (5,), (2, 2), (2, 3), (3, 2)]))
        cuts = {}
        for name, tensor in full.items():
            cut = st.sampled_from([*range(tensor.ndim), None])
            cuts[name] = draw(st.tuples(*[cut] * len(mesh_shape)) | st.none())  # None for a plain tensor
        return mesh_shape, cuts

    return full, layout(), layout()


def as_each_rank(layout, full):
    """Yield each rank with its shards of the tensors, cut by `torch.chunk` as FSDP cuts them."""
    mesh_shape, cuts = layout
    world_size = math.prod(mesh_shape)
    for rank in range(world_size):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
        try:
            mesh = DeviceMesh("cpu", torch.arange(world_size).view(mesh_shape))
            yield rank, {name: shard_of(tensor, mesh, cuts[name]) for name, tensor in full.items()}
        finally:
            dist.destroy_process_group()


def shard_of(tensor, mesh, cuts):
    if cuts is None:
        return tensor.clone()
    local = tensor
    for dim, size, index in zip(cuts, mesh.shape, mesh.get_coordinate(), strict=True):
        if dim is not None:
            chunks = local.chunk(size, dim)
            local = chunks[index] if index < len(chunks) else local.narrow(dim, 0, 0)
    placements = [Replicate() if dim is None else Shard(dim) for dim in cuts]
    local = local.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(cases())
def test_each_element_is_written_once_and_read_into_its_place(case):
    full, old_layout, new_layout = case
    with tempfile.TemporaryDirectory() as folder:
        indexes = []
        with contextlib.closing(as_each_rank(old_layout, full)) as ranks:
            for rank, tensors in ranks:
                shards = stored.shards_to_write(tensors, math.prod(old_layout[0]), rank)
                for file, in_file in stored.assign_to_files(shards, rank).items():
                    stored.write_safetensors(
                        Path(folder, file), {name: shard.values for name, shard in in_file.items()}
                    )
                    indexes.append(stored.index_of_file(file, in_file))
        index = json.loads(json.dumps(stored.merge_indexes(indexes)))
        for name, tensor in full.items():
            assert sum(math.prod(part["sizes"]) for part in index[name]["parts"]) == tensor.numel()

        checkpoint = types.SimpleNamespace(index=index, fetch=lambda file: contextlib.nullcontext(Path(folder, file)))
        with contextlib.closing(as_each_rank(new_layout, full)) as ranks:
            for _, tensors in ranks:
                expected = {name: local(tensor).clone() for name, tensor in tensors.items()}
                for tensor in tensors.values():
                    local(tensor).zero_()
                stored.load_tensors(checkpoint, tensors)
                assert all(torch.equal(local(tensors[name]), expected[name]) for name in full)
