"""Trains a LoRA on the attention and the packed int4 experts of a MoE model, with peft and Trainer.

    python examples/finetune.py ibm-granite/granite-3.1-1b-a400m-instruct --compare

The text is the language reference that Python ships. `--compare` repeats the run on transformers'
own model, in float32 with the dequantized weights, from the same seed and on the same batches.
"""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import twinmoe.torch as tm


def load_dequantized(path: str, packed: Any) -> Any:
    """For the families whose experts have a gate, and are stacked as [E, outputs, inputs]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    for name, module in packed.named_modules():
        if isinstance(module, tm.MoeBlock):
            gate, up, down = tm.dequantize(module.block.experts)
            assert gate is not None
            model.get_parameter(f"{name}.experts.gate_up_proj").data[:] = torch.cat([gate, up], 1)
            model.get_parameter(f"{name}.experts.down_proj").data[:] = down
    return model


def train(model: Any, rows: list[torch.Tensor], rank: int, output: str | None) -> list[float]:
    """One step a row. Gives their losses."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, config)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            learning_rate=5e-4,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
        )
        dataset: Any = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        trainer.train()
    if output:
        model.save_pretrained(output)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("path", help="a plain checkpoint's folder, or its Hugging Face id")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in a step")
    parser.add_argument("--passages", type=int, default=8, help="that the steps take in turn")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--output", help="a folder for the adapter")
    parser.add_argument("--compare", action="store_true")
    given = parser.parse_args(arguments)

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.path)
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    length = given.passages * given.tokens
    tokens = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids[0]
    passages = tokens.split(given.tokens)
    rows = [passages[step % len(passages)] for step in range(given.steps)]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tm.from_pretrained(given.path, "int4", group_size=32, device_map=device)
    losses = {"twinmoe": train(model, rows, given.rank, given.output)}
    if given.compare:
        losses["transformers"] = train(load_dequantized(given.path, model), rows, given.rank, None)
    for name, own in losses.items():
        print(f"{name:>12}:", *(f"{loss:.3f}" for loss in own))
    return losses


if __name__ == "__main__":
    main()
