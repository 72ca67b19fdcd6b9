"""A blend of text and prompts, masked, with named validation sets, on real ranks."""

import json
import random

import pytest
import torch

from launcher.data.blend import Blend
from launcher.data.corpora import stored_corpora
from launcher.errors import Refusal
from tests.support.reference import reference_model
from tests.support.runs import change_run, new_run, saved_weights, train

END = 256
PAIRS = [("2+2=", "4"), ("up? ", "down"), ("a", "bcdefg"), ("hello ", "you"), ("x", "y")]


def loss_of(model, documents):
    """The mean over documents that each have a pass of their own. Each is its ids, and how many of them are given."""
    losses = [
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, given - 1 : -1], ids[given:], reduction="none")
        for ids, given in ((torch.tensor(ids), given) for ids, given in documents)
    ]
    return torch.cat(losses).mean()


def documents_in(batch):
    """Found from the end tokens and the prompts' text, which the product does not go by."""
    for inputs, labels in zip(batch.inputs.tolist(), batch.labels.tolist(), strict=True):
        text = "".join(map(chr, [*inputs, labels[-1] if labels[-1] >= 0 else 0]))
        if "\0" in text[:-1]:  # padding, in place of the last record's end token
            text = text.rstrip("\0") + chr(END)
        for part in text.rstrip("\0").replace(chr(END), chr(END) + "|").split("|"):
            prompts = [prompt for prompt, completion in PAIRS if part == prompt + completion + chr(END)]
            if part:
                yield [*map(ord, part)], len(prompts[0]) if prompts else 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, chance = tmp_path_factory.mktemp("blend"), random.Random(0)
    (path / "web").mkdir()
    for number in range(40):
        (path / f"web/{number}.txt").write_text("".join(chance.choices("ABCDEFGH", k=chance.randrange(1, 20))))
    (path / "chat.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in PAIRS))
    (path / "prose.txt").write_text("Seventeen tokens")
    settings = ["data.blend.web.weight=2", "data.blend.chat.weight=1", "data.prompt_field=q", "data.text_field=a"]
    settings += [f"data.blend.web.path={path}/web", f"data.blend.chat.path={path}/chat.jsonl"]
    settings += [f"data.validation_sets.chat={path}/chat.jsonl", f"data.validation_sets.prose={path}/prose.txt"]
    settings += ["data.mask_documents=true", "data.validation_share=0.2", "parallel.zero=3", "train.micro_batch=2"]
    folder = new_run(path / "run", *settings, "precision=fp32", "checkpoint.every=2", "train.validate_every=3")
    train(folder, stop_after=2)
    return folder, train(change_run(folder, "cluster.gpus_per_node=1"))


def test_loss_and_gradient_are_those_of_each_document_alone_before_and_after_a_resume(run):
    folder, rows = run
    blend = Blend(stored_corpora(folder.read_provenance()), folder.read_config().data, 0, 320)
    model = reference_model(folder)
    for step in (0, 2):
        model.load_state_dict(saved_weights(folder, step) if step else {}, strict=False)
        model.zero_grad()
        loss = loss_of(model, documents_in(blend.train(range(12 * step, 12 * step + 12))))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        assert (rows[step]["loss"], rows[step]["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_named_sets_are_validated_at_step_0_and_with_the_held_out_part(run):
    folder, rows = run
    chat = [([*(prompt + completion).encode(), END], len(prompt)) for prompt, completion in PAIRS]
    sets, model = {"chat": chat, "prose": [([*b"Seventeen tokens", END], 1)]}, reference_model(folder)
    for weights, found in (({}, rows[0]["initial_val_losses"]), (saved_weights(folder), rows[-1]["val_losses"])):
        model.load_state_dict(weights, strict=False)
        assert found == pytest.approx({name: loss_of(model, one).item() for name, one in sets.items()}, rel=1e-5)
    assert [row["step"] for row in rows if row["val_losses"]] == [3, 4]
    assert [row["step"] for row in rows if row["initial_val_loss"]] == [1]
    assert rows[-1]["val_loss"] < rows[0]["initial_val_loss"]


def test_a_changed_blend_is_refused_on_resume(run):
    folder, _ = run
    prose = folder.path.parent / "prose.txt"
    for overrides, message in [
        (["data.blend.web.weight=3"], "data.blend has changed from chat 1.0, web 2.0 to chat 1.0, web 3.0"),
        (["~data.blend.web"], "data.blend has changed"),
        ([f"data.blend.web.path={prose}"], "data.blend.web.path: the corpus at"),
    ]:
        with pytest.raises(Refusal, match=message):
            change_run(folder, *overrides)
    change_run(folder, "data.blend.web.weight=0.6", "data.blend.chat.weight=0.3", "~data.validation_sets.prose")
    change_run(folder, "data.blend.web.weight=3", "data.allow_change=true")
