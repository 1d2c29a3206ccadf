"""Float8 products for the blocks' linear layers, through torchao."""

import torch
from torch import nn

from llm.errors import UserError
from llm.model.layers import Linear


def use_float8(net: nn.Module, scaling: str, device: torch.device, tensor_degree: int) -> None:
    """Weights, their names and their first values stay as they are. A CPU emulates the rounding."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        cure = 'Install dalsegno again the same way, with ".[float8]" in place of ".".'
        raise UserError(f"float8 needs a torchao made for this torch ({error}). {cure}") from None
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no float8 products. Set float8=null.")
    chosen = {
        name: module
        for name, module in net.named_modules()
        if isinstance(module, Linear) and {"mixer", "ffn"} & set(name.split("."))
    }
    multiple = 16 * tensor_degree
    if odd := [name for name, layer in chosen.items() if layer.in_features % multiple or layer.out_features % multiple]:
        sides = " x ".join(map(str, chosen[odd[0]].weight.shape))
        raise UserError(f"float8 needs widths that are multiples of {multiple}, and {odd[0]} is {sides}.")

    recipe = vars(Float8LinearConfig.from_recipe_name(scaling))
    config = Float8LinearConfig(**recipe | {"emulate": device.type == "cpu", "pad_inner_dim": scaling == "tensorwise"})
    convert_to_float8_training(net, config=config, module_filter_fn=lambda module, name: name in chosen)
    for name, layer in chosen.items():
        net.get_submodule(name).initial = layer.initial  # type: ignore[assignment]
