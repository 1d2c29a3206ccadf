"""A sample's boundaries, from cutting and joining to the targets of every head."""

import numpy as np
import pytest

from llm.config.data import DataConfig
from llm.data.stream.collator import Collator
from llm.data.stream.sample import Sample, join_samples
from llm.objectives.next_token import shifted_targets

EOS = 0


def text(*token_ids):
    return Sample(np.array(token_ids, np.uint16), None)


def examples(*token_lists):
    return join_samples([text(*token_ids) for token_ids in token_lists])._replace(has_delimiters=False)


def collate(samples, **settings):
    collator = Collator(DataConfig(path="-", **settings), 6, 100, EOS, None)
    return collator(samples, [0] * len(samples), ["here"] * len(samples))


def test_cutting_and_joining_keep_the_boundaries():
    joined = join_samples([examples([1, 2], [3]), text(), text(4, 5, 6), text()])
    assert joined.boundaries.tolist() == [2, 3]
    assert joined.cut(2, 9).boundaries.tolist() == [1]
    assert [piece.token_ids.tolist() for piece in joined.split_at_boundaries()] == [[1, 2], [3], [4, 5, 6]]
    assert join_samples([text(1), text(2)], mark_boundaries=False).boundaries is None


@pytest.mark.parametrize(("masking", "plain_documents"), [(False, [0] * 6), (True, [0, 0, 1, 1, 1, 1])])
def test_only_boundaries_divide_examples_whatever_divides_the_text_beside_them(masking, plain_documents):
    batch = collate([examples([5, EOS, 6, EOS], [7, 8]), text(5, EOS, 6, 7, 8, 9)], document_masking=masking)
    assert batch["documents"].tolist() == [[0, 0, 0, 0, 1, 1], plain_documents]
    assert batch["max_documents"] == 2


def test_a_batch_without_boundaries_needs_no_mask():
    assert "documents" not in collate([examples([5, EOS, 6]), text(1, 2)])


def test_no_head_has_a_target_across_a_boundary():
    targets = shifted_targets(collate([examples([1, 2, 3], [4, 5, 6])]), num_heads=3)
    assert targets[0].clamp(min=-1).tolist() == [[2, 3, -1, 5, 6, -1], [3, -1, -1, 6, -1, -1], [-1] * 6]


def test_target_masks_apply_to_each_example_by_itself():
    masks = {"target_mask_left": 90, "target_mask_individual": 91, "squash_mask_left": True}
    batch = collate([examples([1, 90, 2], [3, 90, 4])], **masks)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 91, 91]]
    assert batch["labels"].tolist() == [[-100, 2, -100, 4, -100, -100]]
    assert batch["documents"].tolist() == [[0, 0, 1, 1, 1, 1]]
