"""What the peers share. Each is run as `python -m MODULE RESULT_FILE CONFIG [key=value ...]`."""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

import torch

from benchmarks.gpu.stopwatch import Stopwatch, count_model
from dalsegno.config.load import load_config
from llm.config.model import ModelConfig


class Peer:
    """The work that a peer must do, read from the same arguments that `train.py` got."""

    def __init__(self) -> None:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        self.path = Path(sys.argv[1])
        self.config = load_config(sys.argv[2], sys.argv[3:])
        self.gpu = torch.cuda.is_available()
        self.device = torch.device("cuda" if self.gpu else "cpu")
        self.dtype = torch.bfloat16 if self.gpu else torch.float32
        self.compile = self.gpu or self.config.compile is True
        self.batch_size = self.config.global_train_batch_size
        self.microbatch_size = self._microbatch_size()
        model = self.config.model
        assert model.vocab_size is not None
        self.padded_vocab_size = -(-model.vocab_size // model.pad_vocab_to) * model.pad_vocab_to

    def _microbatch_size(self) -> int:
        size = self.config.device_train_microbatch_size
        if not isinstance(size, int) or self.batch_size % size:
            self.give_up("It needs a device_train_microbatch_size that is a number and divides the batch.")
        return size

    def give_up(self, reason: str) -> NoReturn:
        """Record that this peer cannot do the work here, which is no failure of the part."""
        self.path.write_text(json.dumps({"unavailable": reason}))
        sys.exit(0)

    def random_tokens(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The inputs and targets of one microbatch."""
        shape = (2, self.microbatch_size, self.config.max_seq_len)
        inputs, targets = torch.randint(self.padded_vocab_size, shape, device=device)
        return inputs, targets

    def stopwatch(self, network: torch.nn.Module, model: ModelConfig, settings: str) -> Stopwatch:
        """A stopwatch for `network`, which must have exactly as many parameters as `model` describes."""
        facts = count_model(model, self.config.max_seq_len)
        parameters = sum(parameter.numel() for parameter in network.parameters())
        if parameters != facts["parameters"]:
            raise RuntimeError(f"The peer has {parameters:,} parameters, but the model has {facts['parameters']:,}.")
        settings += ", compiled" if self.compile else ", not compiled"
        if self.config.float8:
            settings += f", {self.config.float8} float8"
        tokens = self.batch_size * self.config.max_seq_len
        return Stopwatch(self.path, tokens, self.gpu, {"settings": settings, **facts})
