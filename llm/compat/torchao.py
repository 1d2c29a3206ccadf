"""Patches to torchao, which is optional and so is imported only when one is applied."""

from typing import Any

import torch


def fix_rowwise_autocast() -> None:
    """Let autocast pass a float8 tensor with rowwise scales, as later releases than 0.12 do.

    Autocast only relabels the dtype that a float8 tensor stands for. torchao 0.12 refuses that unless the tensor has a
    single scale, so `float8: rowwise` fails on any device wherever the weights are float32, as under DDP.
    """
    from torchao.float8.float8_ops import FLOAT8_OPS_TABLE

    to_copy = torch.ops.aten._to_copy.default
    original = FLOAT8_OPS_TABLE[to_copy]
    if "_assert_tensorwise_scale" not in original.__code__.co_names:
        return

    def relabel(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if tensor._axiswise_dim is None or kwargs.keys() != {"dtype"}:
            return original(op, args, kwargs)
        return type(tensor)(
            tensor._data,
            tensor._scale,
            kwargs["dtype"],
            tensor._linear_mm_config,
            tensor._gemm_input_role,
            tensor._axiswise_dim,
        )

    FLOAT8_OPS_TABLE[to_copy] = relabel
