"""Hugging Face's models under their own tp_plan: exported, saved, loaded and trained on gloo."""

import pytest
import torch
import torch.distributed as dist
from torch.export import Dim

import meshtrace
from tests.exporting.test_training import local

pytestmark = pytest.mark.stacks


def built(mesh, family, **options):
    import transformers

    from examples.hugging_face import SIZES, by_own_plan

    torch.manual_seed(0)
    return by_own_plan(getattr(transformers, f"{family}Config")(**SIZES | options), mesh)[0]


def assert_close(ours, eager, what):
    """Not bit for bit, since transformers spells its mask out when it is traced."""
    assert ours.keys() == eager.keys()
    for key, (value, placements) in eager.items():
        assert ours[key][1] == placements
        torch.testing.assert_close(ours[key][0], value, rtol=1e-4, atol=1e-6, msg=f"{what} {key}")


def three_steps(model, lengths):
    weights, seen = dict(model.named_parameters()), {}
    optimizer = torch.optim.SGD(weights.values(), lr=0.1, momentum=0.9, foreach=False)
    for step, length in enumerate(lengths):
        ids = torch.randint(64, (2, length), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        seen |= {(step, name): local(each.grad) for name, each in weights.items()}
        seen[step, "loss"] = local(loss)
        optimizer.step()
    return seen | {name: local(each) for name, each in weights.items()}


@pytest.mark.parametrize(
    ("family", "options", "lengths"),
    [
        ("Llama", {}, (8, 8, 8)),
        ("Qwen3", {}, (8, 8, 8)),
        ("Gemma", {"tie_word_embeddings": False}, (8, 8, 8)),
        ("Gemma3Text", {"tie_word_embeddings": False}, (8, 8, 8)),
        ("Mixtral", {"num_local_experts": 4}, (8, 8, 8)),
        ("Qwen3", {}, (8, 5, 13)),
    ],
)
def test_three_steps_equal_eagers(family, options, lengths, tmp_path):
    def on_rank(mesh):
        eager, model = (
            three_steps(built(mesh, family, **options), lengths),
            built(mesh, family, **options),
        )
        given = {name: torch.ones(2, 8, dtype=torch.long) for name in ("input_ids", "labels")}
        sizes = {name: {1: Dim.DYNAMIC} for name in given} if len(set(lengths)) > 1 else None
        program = meshtrace.export(model, (), given, dynamic_shapes=sizes, training=True)
        if mesh.get_rank() == 0:
            meshtrace.save(program, tmp_path / "model.mtp", mesh)
        dist.barrier()
        loaded = meshtrace.load(
            tmp_path / "model.mtp", mesh, built(mesh, family, **options).state_dict()
        )
        assert_close(three_steps(loaded, lengths), eager, "loaded")
        assert_close(three_steps(program.module(), lengths), eager, "exported")
        return True

    assert all(meshtrace.run(on_rank, {"tp": 2}, timeout=240))
