"""The interface of mixers and feed-forwards: what a class gets for free, and what is refused."""

import random
from typing import Literal

import pytest
import torch
from torch import nn

import dalsegno
from dalsegno.config.run import RunConfig
from llm.config.model import ModelConfig
from llm.errors import UserError
from llm.model import feed_forwards, mixers
from llm.model.build import check_sublayers
from llm.model.causality import check_causality
from llm.model.context import Cache
from llm.model.mixers.spectral import LAYER_CLASS as Spectral
from llm.model.mixers.window import LAYER_CLASS as Window
from llm.model.transformer import HeadSpec
from llm.optim.groups import describe_parameters
from llm.parallel.tensor import check_tensor_parallel
from tests.harness import ROOT, TENSOR, Launch, assert_close, train_rank
from tests.model.nets import SMALL, build, close, tokens

CONVOLUTION = {"target": f"{ROOT}/examples/mixer.py:GatedConvolution"}
EXTRA_TENSORS = {
    "empty": lambda: nn.Parameter(torch.empty(3)),
    "scalar": lambda: nn.Parameter(torch.tensor(1.0)),
    "frozen": lambda: nn.Parameter(torch.ones(3), requires_grad=False),
    "plain": lambda: torch.ones(3),
    "unseeded": lambda: nn.Parameter(torch.full((3,), random.random())),
}


class RunningSum(dalsegno.Mixer):
    """It has no `decode`, and its output depends on the positions and on every earlier token."""

    def __init__(self, config, layer, causal, extra=None):
        super().__init__(config, layer, causal)
        self.linear = nn.Linear(config.d_model, config.d_model)
        self.gain = nn.Parameter(torch.full((config.d_model,), 0.5))
        self.register_buffer("frequencies", torch.arange(config.d_model) / 7)
        if extra == "tied":
            self.extra = self.linear
        elif extra:
            self.extra = EXTRA_TENSORS[extra]()

    def forward(self, x, context):
        waves = (context.positions[..., None] * self.frequencies).cos()
        return self.gain * (self.linear(x) * waves).cumsum(dim=1)


class NoForward(dalsegno.Mixer):
    pass


class NoContext(dalsegno.Mixer):
    def forward(self, x):
        return x


class Pooled(dalsegno.Mixer):
    def forward(self, x, context):
        return x.mean(dim=1, keepdim=True)


class Forgetful(RunningSum):
    def decode(self, x, context, cache):
        return x


class Centred(dalsegno.Mixer):
    """A convolution that sees one token ahead, but starts at zero."""

    supports_bidirectional = True

    def __init__(self, config, layer, causal):
        super().__init__(config, layer, causal)
        self.convolution = nn.Conv1d(config.d_model, config.d_model, 3, padding=1)
        nn.init.zeros_(self.convolution.weight)

    def forward(self, x, context):
        return self.convolution(x.mT).mT


class AcrossDocuments(RunningSum):
    supports_document_masking = True


class OwnSpectral(Spectral):
    """Causal, but its FFT spreads rounding errors over all positions."""


class OwnWindow(Window):
    """It keeps documents apart."""


class Noisy(RunningSum):
    def forward(self, x, context):
        return super().forward(x, context) + torch.rand_like(x)


class GpuOnly(dalsegno.Mixer):
    def forward(self, x, context):
        raise RuntimeError("expected a CUDA tensor")


class TokenShift(dalsegno.FeedForward):
    def forward(self, x, context):
        return nn.functional.pad(x, (0, 0, 1, -1))


def custom(name, **args):
    return {"target": f"{__name__}:{name}", "args": args}


@pytest.mark.parametrize("mixer", [custom("RunningSum"), CONVOLUTION], ids=["fallback", "its own decode"])
def test_cached_decoding_equals_the_full_pass(mixer):
    net = build(mixers=[mixer, "window"], window_size=4)
    ids = tokens()
    cache = Cache(2)
    with torch.no_grad():
        net(ids[:, :3], cache=cache)
        cache.rewind(3)
        parts = [net(part, cache=cache) for part in ids.split([5, 1, 1, 4, 13], dim=1)]
        close(torch.cat(parts, dim=1), net(ids))


def test_initial_values_are_the_constructors_and_follow_the_seed_and_the_name():
    def mixers_of(seed):
        return [block.mixer for block in build(seed=seed, mixers=[custom("RunningSum")]).blocks]

    first, second = mixers_of(0)
    assert torch.equal(first.gain, torch.full((32,), 0.5))
    assert torch.equal(first.frequencies, torch.arange(32) / 7)
    assert first.linear.weight.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.1)  # torch's default
    assert torch.equal(first.linear.weight, mixers_of(0)[0].linear.weight)
    assert not torch.equal(first.linear.weight, second.linear.weight)
    assert not torch.equal(first.linear.weight, mixers_of(1)[0].linear.weight)


@pytest.mark.parametrize(
    ("mixer", "reason"),
    [
        ({"target": "torch.nn:Identity"}, "must be a subclass of dalsegno.Mixer"),
        (custom("NoForward"), "must define forward"),
        (custom("NoContext"), r"forward must take \(self, x, context\)"),
        (custom("RunningSum", typo=1), "unexpected keyword argument 'typo'"),
        (custom("RunningSum", extra="empty"), "leaves extra uninitialised"),
        (custom("RunningSum", extra="scalar"), "extra has no dimension"),
        (custom("RunningSum", extra="frozen"), "extra is not trained"),
        (custom("RunningSum", extra="plain"), "extra is a plain tensor"),
        (custom("RunningSum", extra="tied"), "extra.weight is the same parameter as linear.weight"),
        (custom("RunningSum", extra="unseeded"), "extra gets other values each time"),
    ],
)
def test_a_class_that_cannot_be_trained_is_refused(mixer, reason):
    with pytest.raises(UserError, match=reason):
        check_sublayers(ModelConfig(**SMALL, mixers=[mixer]), causal=True, document_masking=False)


def test_what_a_mixer_does_not_support_is_refused():
    with pytest.raises(UserError, match="supports_bidirectional"):
        build(mixers=[CONVOLUTION], head_spec=HeadSpec(cond_dim=8))
    with pytest.raises(UserError, match="supports_document_masking"):
        build(mixers=[CONVOLUTION])(tokens(), documents=torch.zeros_like(tokens()))
    with pytest.raises(UserError, match="shape of their input"):
        build(mixers=[custom("Pooled")])(tokens())
    with pytest.raises(UserError, match=r"must call cache\.extend"):
        build(mixers=[custom("Forgetful")])(tokens(), cache=Cache(2))


@pytest.mark.parametrize("max_seq_len", [8, 2048])
@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ({"mixers": ["attention", custom("Centred")]}, "Centred is not causal"),
        ({"mixers": [custom("AcrossDocuments")]}, "AcrossDocuments declares supports_document_masking, but"),
        ({"feed_forward": custom("TokenShift")}, "TokenShift must treat each token by itself"),
    ],
)
def test_a_layer_that_sees_what_it_must_not_is_refused(layers, reason, max_seq_len):
    with pytest.raises(UserError, match=reason):
        check_causality(ModelConfig(**SMALL, **layers), max_seq_len, HeadSpec())


@pytest.mark.parametrize(
    ("mixer", "head_spec"),
    [
        (CONVOLUTION, HeadSpec()),
        (custom("OwnSpectral"), HeadSpec()),
        (custom("OwnWindow"), HeadSpec()),
        (custom("OwnWindow"), HeadSpec(cond_dim=8)),
        (custom("Noisy"), HeadSpec()),
        (custom("Centred"), HeadSpec(cond_dim=8)),
    ],
)
def test_a_sound_mixer_passes_the_causality_check_which_draws_no_random_numbers(mixer, head_spec, monkeypatch):
    monkeypatch.setattr("llm.model.causality.log.warning", pytest.fail)
    random_state = torch.get_rng_state()
    check_causality(ModelConfig(**SMALL, mixers=[mixer]), 128, head_spec)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_mixer_that_needs_a_gpu_is_reported_as_unchecked(monkeypatch):
    warnings = []
    monkeypatch.setattr("llm.model.causality.log.warning", warnings.append)
    check_causality(ModelConfig(**SMALL, mixers=[custom("GpuOnly")]), 128, HeadSpec())
    assert len(warnings) == 1
    assert "GpuOnly was not checked for causality" in warnings[0]


def test_a_subclass_does_not_inherit_a_tensor_plan():
    net = build()
    check_tensor_parallel(net, 2, 1)
    net.blocks[1].ffn.__class__ = type("Changed", (type(net.blocks[1].ffn),), {})
    with pytest.raises(UserError, match="Changed has no tensor-parallel plan"):
        check_tensor_parallel(net, 2, 1)


def test_a_convolutions_kernel_is_not_a_matrix_for_muon():
    roles = {info.name: info.role for info in describe_parameters(build(mixers=[CONVOLUTION]))}
    assert roles["blocks.0.mixer.convolution.weight"] == "filter"
    assert roles["blocks.0.mixer.value.weight"] == "hidden"


NEW_LAYER = """
import dalsegno
from torch import nn
from llm.model.sublayer import TensorPlan

class New(dalsegno.{base}):
    tensor_plan = TensorPlan(colwise=("expand",), rowwise=("contract",))

    def __init__(self, config, *arguments):
        super().__init__(config, *arguments)
        self.expand = nn.Linear(config.d_model, 16)
        self.contract = nn.Linear(16, config.d_model)

    def forward(self, x, context):
        return self.contract(self.expand(x){across_tokens}.tanh())

LAYER_CLASS = New
"""


def train_with_new_layers(folder, arguments):
    """As if each folder had one more file, and the config one more name for it."""
    mixers.__path__.append(str(folder / "mixers"))
    feed_forwards.__path__.append(str(folder / "feed_forwards"))
    ModelConfig.model_fields["mixers"].annotation = tuple[Literal["attention", "new"], ...]
    ModelConfig.model_fields["feed_forward"].annotation = Literal["new"]
    ModelConfig.model_fields["feed_forward"].metadata = []
    ModelConfig.model_rebuild(force=True)
    RunConfig.model_rebuild(force=True)
    train_rank(arguments, [])


def test_a_new_built_in_layer_needs_only_its_file_and_its_name_even_under_tensor_parallelism(new_run, tmp_path):
    for folder, base, across_tokens in [("mixers", "Mixer", ".cumsum(dim=1)"), ("feed_forwards", "FeedForward", "")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "new.py").write_text(NEW_LAYER.format(base=base, across_tokens=across_tokens))
    settings = ["model.mixers=[new, attention]", "model.feed_forward=new", "callbacks.sampling={num_samples: 1}"]

    def train(ranks, *layout):
        run = new_run()
        Launch(run.root, train_with_new_layers, (tmp_path, [str(run.config), *settings, *layout]), ranks).expect()
        return run

    alone = train(1)
    sharded = train(2, *TENSOR)
    assert {"model/blocks.0.mixer.expand.weight", "model/blocks.1.ffn.contract.bias"} <= alone.tensors().keys()
    assert_close(sharded, alone)
    assert sharded.store.read("samples/step-6.jsonl") == alone.store.read("samples/step-6.jsonl")
