import deepspeed
import torch
from common import RATE, STEPS, TOKENS, parser, record
from transformers import AutoModelForCausalLM

options = deepspeed.add_config_arguments(parser())
options.add_argument("--local_rank", type=int, default=-1)
options = options.parse_args()
model = AutoModelForCausalLM.from_pretrained(options.model)
engine, *_ = deepspeed.initialize(options, model, torch.optim.SGD(model.parameters(), lr=RATE))
for _ in range(STEPS):
    for batch in TOKENS[engine.global_rank :: 2].split(engine.train_micro_batch_size_per_gpu()):
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
engine.save_checkpoint(f"{options.out}/old")
record(engine, options.out, local_rank=options.local_rank)
