"""What each format of quantize_model costs a pretrained language model in accuracy."""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.table import align
from normkern.models.report import describe
from normkern.quantization.recipes import RECIPES, WEIGHT_ONLY_RECIPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Chapters of Python's language reference, which every installation has for `help()`.
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "import", "function"))
WINDOW = 512


class Accuracy(NamedTuple):
    perplexity: float
    divergence: float  # The mean over tokens of KL(stock ‖ this model), in nats.
    agreement: float  # How often its likeliest token is the stock model's.


def windows(tokenizer: Any, text: str, count: int) -> Tensor:
    """The start of the text as `[count, WINDOW]` tokens, or fewer rows if it is too short."""
    tokens = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0]
    return tokens.unfold(0, WINDOW, WINDOW)[:count]


@torch.no_grad()
def predictions(model: Any, tokens: Tensor) -> Tensor:
    """For each token but a window's first, the log-probabilities that the model gave before it."""
    logits = (model(row[None].to(model.device), use_cache=False).logits[0, :-1] for row in tokens)
    return torch.cat([each.float().log_softmax(-1).cpu() for each in logits])


def score(predicted: Tensor, stock: Tensor, tokens: Tensor) -> Accuracy:
    return Accuracy(
        F.nll_loss(predicted, tokens[:, 1:].flatten()).exp().item(),
        F.kl_div(predicted, stock, reduction="batchmean", log_target=True).item(),
        (predicted.argmax(-1) == stock.argmax(-1)).float().mean().item(),
    )


def main(argv: list[str] | None = None) -> None:
    import transformers

    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL, help=f"a name or a folder (default: {MODEL})")
    add("--text", type=Path, metavar="FILE", help="(default: part of Python's language reference)")
    add("--windows", type=int, default=6, help=f"how many of {WINDOW} tokens (default: 6)")
    options = parser.parse_args(argv)

    text = options.text.read_text() if options.text else TEXT
    tokens = windows(
        transformers.AutoTokenizer.from_pretrained(options.model), text, options.windows
    )
    # On the CPU, where every format runs. In fp32 the only error is the format's.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stock = predictions(model, tokens)
    lines = [[f"[{tokens.numel()} tokens]", "layers", "perplexity", "KL", "same top token"]]
    lines.append(["stock", "0", *_figures(score(stock, stock, tokens))])
    for recipe in (*WEIGHT_ONLY_RECIPES, *RECIPES):
        quantized = copy.deepcopy(model)
        report = nk.quantize_model(quantized, recipe.format, weight_only=recipe.weight_only)
        accuracy = score(predictions(quantized, tokens), stock, tokens)
        name = describe(recipe.name, recipe.weight_only)
        lines.append([name, str(len(report.quantized)), *_figures(accuracy)])
    print(align(lines, left=(0,)))


def _figures(accuracy: Accuracy) -> list[str]:
    return [f"{accuracy.perplexity:.2f}", f"{accuracy.divergence:.3f}", f"{accuracy.agreement:.0%}"]


if __name__ == "__main__":
    main()
