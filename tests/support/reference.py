"""A plain single-process PyTorch loop over transformers' own forward pass, to hold runs against."""

import torch
from transformers import AutoModelForCausalLM

from launcher.data.corpus import Corpus
from launcher.data.samples import Samples
from launcher.model.build import build_skeleton
from launcher.model.random_weights import random_weights
from launcher.model.source import read_saved_config


def reference_model(folder):
    """The FP32 model that a run from random weights starts with."""
    config = read_saved_config(folder.model_path)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    weights = random_weights(build_skeleton(config), folder.read_config().train.seed, torch.device("cpu"))
    model.load_state_dict(dict(weights), strict=False)
    return model


def reference_run(folder, rates):
    """Each step's loss and gradient norm, and the final weights, given each step's learning rate."""
    config, model = folder.read_config(), reference_model(folder)
    samples = Samples(Corpus(**folder.read_provenance()["corpus"]), config.data, config.train.seed, 2**20)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": config.optimizer.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, betas=config.optimizer.betas, eps=config.optimizer.eps)
    losses, norms, size = [], [], config.train.global_batch
    for step, lr in enumerate(rates):
        batch = samples.train(range(step * size, (step + 1) * size))
        loss = mean_loss(model, torch.from_numpy(batch.inputs), torch.from_numpy(batch.labels))
        adam.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip or torch.inf).item())
        losses.append(loss.item())
        for group in adam.param_groups:
            group["lr"] = lr
        adam.step()
    return losses, norms, model


def mean_loss(model, inputs, labels):
    return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten())


def relative_error(found, expected):
    """Between two dicts of tensors, taken as one vector."""
    difference = torch.cat([(found[name].float() - value).flatten() for name, value in expected.items()])
    return (difference.norm() / torch.cat([value.flatten() for value in expected.values()]).norm()).item()
