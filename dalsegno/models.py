"""A trained model, loaded into one process."""

from dataclasses import dataclass

import torch

from dalsegno.config import RunConfig
from dalsegno.machine import pick_device
from llm.checkpoint.reader import Checkpoint, checkpoints_at, newest_intact
from llm.checkpoint.state import model_tensors
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.eval.generate import Sampling, generate
from llm.model.transformer import Transformer


@dataclass(frozen=True)
class Model:
    net: Transformer
    tokenizer: Tokenizer

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str:
        """The prompt and its continuation, up to the end-of-text token."""
        tokenizer, end = self.tokenizer, self.tokenizer.eos_id
        ids = tokenizer.encode(prompt)
        context = ids or [index for index in (tokenizer.bos_id, end) if index is not None][:1]
        if not context:
            raise UserError("This tokenizer has no token to start a document with, so give a prompt.")
        sampling = Sampling(temperature, top_k, top_p, tokenizer.vocab_size)
        tokens = torch.tensor([context], device=self.net.embedding.weight.device)
        new = generate(self.net, tokens, max_new_tokens, sampling, seed, end)[0].tolist()
        return tokenizer.decode(ids + [index for index in new if index != end])


def load_model(location: str, device: str = "auto") -> Model:
    """The newest intact checkpoint of a run folder, or the one in a `step-N` folder."""

    def load(checkpoint: Checkpoint) -> Model:
        config = RunConfig.model_validate(checkpoint.state["config"])
        with torch.device("meta"):
            net = Transformer(config.model, config.max_seq_len)
        checkpoint.read_into(model_tensors(net.to_empty(device=pick_device(device))))
        return Model(net.eval(), checkpoint.tokenizer())

    return newest_intact(checkpoints_at(location), load)[1]
