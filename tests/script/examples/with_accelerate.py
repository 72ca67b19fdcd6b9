import torch
from accelerate import Accelerator
from common import RATE, STEPS, TOKENS, parser, record
from transformers import AutoModelForCausalLM

options = parser().parse_args()
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model = AutoModelForCausalLM.from_pretrained(options.model)
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(TOKENS, batch_size=2))
for _ in range(STEPS):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch, labels=batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.8)
            optimizer.step()
            optimizer.zero_grad()
record(model, options.out)
