"""A kill in mid-compilation leaves nothing in Inductor's cache that a later launch would take for a kernel."""

import ctypes
import os
import shlex
from pathlib import Path

import pytest
from torch._inductor import cpp_builder

from llm.compat.torch import build_cpp_kernels_atomically


def test_a_kernel_appears_only_when_it_is_complete(tmp_path, monkeypatch):
    def die_while_linking(command, **_):
        words = shlex.split(command)
        Path(words[words.index("-o") + 1]).write_bytes(b"\x7fELF")
        raise KeyboardInterrupt

    monkeypatch.setattr(cpp_builder.CppBuilder, "build", cpp_builder.CppBuilder.build)  # restored after the test
    build_cpp_kernels_atomically()
    source = tmp_path / "kernel.cpp"
    source.write_text('extern "C" int answer() { return 42; }')
    builder = cpp_builder.CppBuilder("kernel", [str(source)], cpp_builder.CppOptions(), str(tmp_path))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpp_builder, "run_compile_cmd", die_while_linking)
        builder.build()
    assert not os.path.exists(builder.get_target_file_path())
    builder.build()
    assert ctypes.CDLL(builder.get_target_file_path()).answer() == 42
