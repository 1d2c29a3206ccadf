"""The loss of each sequence, from which the loss of each data source is logged."""

import pytest
import torch

from examples.objective import LabelSmoothing
from llm.config.objective import FlowMatchingConfig
from llm.objectives.flow_matching import FlowMatching
from llm.objectives.next_token import NextToken
from tests.model.nets import build, open_gates

OBJECTIVES = {
    "next token": NextToken(z_loss=0.1),
    "multi-token": NextToken(heads=2),
    "flow, cross-entropy": FlowMatching(FlowMatchingConfig(loss="cross_entropy"), 101),
    "flow, generalized KL": FlowMatching(FlowMatchingConfig(loss="generalized_kl"), 101),
    "the user's own": LabelSmoothing(),
}


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_each_is_the_loss_of_that_sequence_alone_and_no_gradient_changes(objective):
    net = open_gates(build(n_layers=3, head_spec=objective.head_spec))
    token_ids = torch.randint(101, (3, 24), generator=torch.Generator().manual_seed(0))
    labels = token_ids.clone()
    labels[1, :9] = -100

    def run(rows, **extra):
        batch = {"input_ids": token_ids[rows], "labels": labels[rows], "places": torch.tensor(rows), "counts": {}}
        batch = objective.prepare(batch | {"lengths": torch.full((len(rows),), 24)} | extra)
        output = objective(net, batch | {"totals": batch["counts"]})
        return output, torch.autograd.grad(output.loss, list(net.parameters()), materialize_grads=True)

    plain, plain_gradients = run([0, 1, 2])
    output, gradients = run([0, 1, 2], sources=torch.tensor([0, 1, 0]))
    assert plain.sequence_nll is None and not output.sequence_nll.requires_grad
    assert all(map(torch.equal, gradients, plain_gradients))
    assert output.sequence_nll.tolist() == pytest.approx([run([row])[0].nll.item() for row in range(3)], rel=1e-5)
