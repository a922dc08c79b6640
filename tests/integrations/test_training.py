"""`Trainer`, PEFT and `pipeline` with a converted model."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8_fx
from tests.checkpoint.helpers import bits, logits, schemes_in
from tests.helpers import schemes
from tests.models import tiny

FROZEN = "linears of a converted model are frozen"
TOKENS = torch.randint(1, 100, (8, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def converted(build=tiny.llama, scheme="nvfp4_weight_only"):
    torch.manual_seed(0)
    return fp8_fx.quantize_(build(), scheme)


def with_lora(model):
    config = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["lm_head"]
    )
    return peft.get_peft_model(model, config)


def trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, eval_steps=2, eval_strategy="steps", use_cpu=True,
        per_device_train_batch_size=2, learning_rate=0.01, report_to="none", disable_tqdm=True,
        **options,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)


@pytest.mark.quick_cases("llama-nvfp4.*")
@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        (tiny.llama, "nvfp4_weight_only"),
        (tiny.mixtral, "rowwise"),
        (tiny.llama, "int8_weight_only"),
    ],
)
def test_resuming_and_the_best_model_without_an_adapter(build, scheme, tmp_path):
    with pytest.warns(UserWarning, match=FROZEN) as caught:
        trainer(straight := converted(build, scheme), tmp_path).train()
    assert sum(FROZEN in str(each.message) for each in caught) == 1
    middle = bits(fp8_fx.from_pretrained(tmp_path / "checkpoint-2"))
    assert bits(converted(build, scheme)) != middle != bits(straight)
    with pytest.warns(UserWarning, match=FROZEN):
        trainer(resumed := converted(build, scheme), tmp_path / "b").train(
            str(tmp_path / "checkpoint-2")
        )
    assert bits(resumed) == bits(straight)
    options = {"load_best_model_at_end": True, "greater_is_better": True}  # so the earlier one
    with pytest.warns(UserWarning, match=FROZEN):
        trainer(best := converted(build, scheme), tmp_path / "c", **options).train()
    assert bits(best) == middle


@pytest.mark.parametrize("other", ["rowwise", {"*": {"scheme": "int8", "rotate": False}}])
def test_tensors_of_another_scheme_are_refused(other, tmp_path):
    fp8_fx.save(converted(scheme=other), tmp_path)
    before = bits(model := converted(scheme="int8"))
    with pytest.raises(ValueError, match=r"fp8_fx\.load"):
        model.load_state_dict(load_file(tmp_path / "model.safetensors"), False)
    assert bits(model) == before


def test_an_adapter_trains_compiled_and_resumes(tmp_path):
    def build():
        model = with_lora(converted())
        model.get_base_model().model.compile(backend="fp8_fx")
        return model

    trainer(straight := build(), tmp_path).train()
    assert "nvfp4_weight_only" in schemes(straight).values()
    trainer(resumed := build(), tmp_path / "b").train(str(tmp_path / "checkpoint-2"))
    assert bits(resumed) == bits(straight) != bits(build())


def test_a_model_from_the_config_trains_too_and_saves_its_own_state(tmp_path):
    tiny.llama().save_pretrained(tmp_path)
    config = fp8_fx.FP8FxConfig()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    with pytest.warns(UserWarning, match=FROZEN):
        trainer(model, tmp_path).train()
    model.save_pretrained(tmp_path / "out", state_dict=torch.compile(model).state_dict())
    assert bits(fp8_fx.from_pretrained(tmp_path / "out")) == bits(model)


def test_a_peft_model_is_saved_as_its_base_and_its_adapter(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "source")
    base = fp8_fx.from_pretrained(tmp_path / "source")
    plain, model = bits(base), with_lora(copy.deepcopy(base)).eval()
    before = bits(model)
    fp8_fx.save(model, folder := tmp_path / "out")
    assert bits(model) == before == bits(fp8_fx.from_pretrained(folder))
    other = with_lora(converted(scheme="rowwise")).eval()
    assert bits(fp8_fx.load(other, folder)) == before and torch.equal(logits(other), logits(model))
    with pytest.warns(UserWarning, match="leaves out the adapter"):
        assert bits(fp8_fx.load(tiny.llama(), folder)) == plain
    fp8_fx.save(base, folder)
    assert bits(fp8_fx.from_pretrained(folder)) == plain


def test_a_pipeline_of_transformers():
    made = transformers.pipeline(
        "text-generation", tiny.llama(), tokenizer=tiny.tokenizer(), device="cpu"
    )
    assert fp8_fx.quantize_(fp8_fx.configure(made, "int8")) is made
    made("w1 w2", max_new_tokens=1)
    assert schemes_in(made.model) == {"int8"}
    assert fp8_fx.report(made).to_dict()["totals"]["rewritten"] == 14
