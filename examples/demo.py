"""Compile GPT-2 with fp8_fx, generate text, and show what changed and how much."""

import argparse

import torch
import transformers
from torch import Tensor

import fp8_fx

PROMPT = "The best thing about eight-bit floating point numbers is"


def load(small: bool) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    if not small:
        name = "openai-community/gpt2"
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=128, n_layer=2, n_head=4, vocab_size=128, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval(), transformers.ByT5Tokenizer()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a random model; no download")
    model, tokenizer = load(parser.parse_args().small)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)
    tokens = tokenizer(PROMPT, add_special_tokens=False, return_tensors="pt").input_ids.to(device)
    fast = torch.compile(model, backend="fp8_fx")

    def predict(runner: torch.nn.Module) -> Tensor:
        torch._dynamo.mark_dynamic(tokens, 1)  # With no KV cache, one graph serves every step.
        return runner(tokens, use_cache=False).logits[0].float().log_softmax(-1)

    print(f"Compiling for {device}; the first call takes a minute or two.", flush=True)
    for _ in range(20):
        tokens = torch.cat([tokens, predict(fast)[-1].argmax().view(1, 1)], 1)
    exact, ours = predict(model), predict(fast)

    print(f"\n{tokenizer.decode(tokens[0])}\n\n{fp8_fx.report(fast)}\n")
    print(
        f"Mean KL to the original: {(exact.exp() * (exact - ours)).sum(-1).mean():.2g} nats a token"
    )


if __name__ == "__main__":
    main()
