"""The real Trainer, Accelerate and PEFT, on tiny random models."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stiefel
from stiefel.integrations._folders import warn_of_unrestored
from stiefel.integrations.lightning import StiefelCallback as LightningCallback
from stiefel.integrations.transformers import StiefelCallback, keep_constraints
from tests.helpers import orthogonality_error

PATTERN = "*.attn.c_proj.weight"
TOKENS = torch.randint(30, (32, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(True)


def gpt(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 30}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(dtype)


def lora_config(cls=peft.LoraConfig, **options):
    return cls(target_modules=["c_attn"], fan_in_fan_out=True, **options)


def lora(model, name="default"):
    return peft.get_peft_model(model, lora_config(r=4), name)


def as_before(folder):
    """Leave an adapter's constraints in their own file alone, as earlier versions saved them."""
    config = json.loads((path := folder / "adapter_config.json").read_text())
    del config["auto_mapping"]["stiefel_constraints"]
    path.write_text(json.dumps(config))


def trainer(model, folder, callbacks=None, optimizer=None, **options):
    settings = {"max_steps": 6, "learning_rate": 0.02, "save_steps": 3, "logging_steps": 2}
    settings |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "weight_decay": 0.1}
    args = transformers.TrainingArguments(folder, **settings | options)
    callbacks = callbacks or [StiefelCallback()]
    return transformers.Trainer(
        model, args, train_dataset=DATA, callbacks=callbacks, optimizer_cls_and_kwargs=optimizer
    )


@pytest.mark.parametrize("wrapper", ["peft", "module"])
def test_a_model_within_the_kept_one_saves_its_constraints(tmp_path, wrapper):
    base = stiefel.constrain(gpt(), PATTERN)
    if wrapper == "peft":
        base = keep_constraints(lora(base)).merge_and_unload()
    else:
        keep_constraints(torch.nn.Sequential(base))
    base.save_pretrained(tmp_path)
    loaded = keep_constraints(transformers.GPT2LMHeadModel.from_pretrained(tmp_path))
    assert len(stiefel.residuals(loaded)) == 2


@pytest.mark.parametrize("wrap", [stiefel.nn.factor, stiefel.nn.rotate])
def test_new_parameters_that_peft_would_not_save_are_told_of(wrap):
    with pytest.warns(UserWarning, match="modules_to_save"):
        wrap(lora(gpt()), "*.c_fc")


def test_a_factored_model_resumes_exactly_and_merges_into_a_plain_one(tmp_path):
    whole, resumed = (stiefel.nn.factor(gpt(), "*.c_fc", 8) for _ in range(2))
    trainer(whole, tmp_path).train()
    trainer(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    logits = whole.eval()(TOKENS).logits
    stiefel.nn.merge(whole).save_pretrained(tmp_path / "merged")
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(loaded(TOKENS).logits, logits)


@pytest.mark.filterwarnings("error:.*is not on")
def test_an_adapter_from_a_subfolder_does_not_get_the_default_ones_constraints(tmp_path):
    (model := lora(gpt())).add_adapter("b", lora_config(r=4))
    stiefel.constrain(model, ["*.lora_A.default.*", "*.0.*.lora_A.b.*"])
    keep_constraints(model).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path / "b", "b")
    assert len(stiefel.residuals(keep_constraints(loaded, tmp_path))) == 1


def test_an_adapter_that_is_switched_to_under_the_old_optimizer_is_told_of(tmp_path):
    (model := lora(gpt())).add_adapter("second", lora_config(r=4))
    (run := trainer(stiefel.constrain(model, "*.lora_A.*"), tmp_path, max_steps=3)).train()
    model.set_adapter("second")
    with pytest.warns(UserWarning, match=r"lora_A\.second\.weight.* is not being trained"):
        run.train()


def test_keeping_constraints_that_were_never_saved_is_told_of(tmp_path):
    stiefel.constrain(gpt(), PATTERN).save_pretrained(tmp_path / "whole")
    adapted = keep_constraints(stiefel.constrain(lora(gpt()), "*.lora_A.*.weight"))
    adapted.save_pretrained(tmp_path / "adapter")
    as_before(tmp_path / "adapter")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    for model in (whole, peft.PeftModel.from_pretrained(gpt(), tmp_path / "adapter")):
        with pytest.warns(UserWarning, match="found no constraint.* pass its folder"):
            keep_constraints(model)


def test_a_resized_head_is_told_of_also_in_pefts_copy(tmp_path):
    model = gpt()
    model.config.tie_word_embeddings, model.lm_head = False, torch.nn.Linear(16, 30, bias=False)
    stiefel.constrain(model, "lm_head.weight").resize_token_embeddings(32, mean_resizing=False)
    model = peft.get_peft_model(model, lora_config(r=4, modules_to_save=["lm_head"]))
    with pytest.warns(UserWarning, match=r"lm_head.*weight is not on Stiefel"):
        trainer(stiefel.constrain(model, "*.lora_A.*"), tmp_path, max_steps=3).train()


def test_a_backbone_that_was_saved_under_a_head_is_told_of_by_lightnings_callback(tmp_path):
    keep_constraints(stiefel.constrain(gpt(), PATTERN)).save_pretrained(tmp_path)
    backbone = transformers.AutoModel.from_pretrained(tmp_path)
    module = torch.nn.Sequential(backbone, stiefel.nn.OrthogonalLinear(16, 2))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="train free"):
        LightningCallback().on_fit_start(None, module)


def test_resuming_with_only_some_of_the_constraints_warns(tmp_path):
    trainer(stiefel.constrain(gpt(), PATTERN), tmp_path, max_steps=3).train()
    partly = stiefel.constrain(gpt(), "*.0.attn.c_proj.weight")
    with pytest.warns(UserWarning, match=r"checkpoint constrains transformer\.h\.1\.attn"):
        trainer(partly, tmp_path / "elsewhere", max_steps=4).train(str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize("by", ["PeftModel", "Transformers"])
def test_a_second_adapter_is_restored_or_told_of(tmp_path, by):
    keep_constraints(SETUPS["lora"]()).save_pretrained(tmp_path)
    as_before(tmp_path)

    def loaded():
        if by == "PeftModel":
            return peft.PeftModel.from_pretrained(gpt(), tmp_path, "first")
        (model := gpt()).load_adapter(str(tmp_path), "first")
        return model

    model = keep_constraints(loaded(), tmp_path)
    model.load_adapter(str(tmp_path), "second")
    assert constrained_names(model).count("c_attn.lora_A.second.weight") == 2

    (model := loaded()).load_adapter(str(tmp_path), "second")
    with warnings.catch_warnings(action="error"):  # its own folder may yet be given
        keep_constraints(model, tmp_path, "first")
    model.set_adapter("second")
    with pytest.warns(UserWarning, match=r"lora_A\.second\.weight.*its adapter's folder"):
        trainer(model, tmp_path / "run", max_steps=3).train()


SETUPS = {
    "whole": lambda: stiefel.constrain(gpt(), PATTERN),
    "bfloat16": lambda: stiefel.constrain(gpt(torch.bfloat16), PATTERN),
    "ours": lambda: stiefel.constrain(gpt(), PATTERN),
    "lora": lambda: stiefel.constrain(lora(gpt()), "*.lora_A.*.weight"),
    "named": lambda: stiefel.constrain(lora(gpt(), "mine"), "*.lora_A.*.weight"),
    "rotated": lambda: stiefel.nn.rotate(gpt().requires_grad_(False), "*.c_proj", 6, "both"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_training_keeps_the_constraints_and_resumes_exactly(tmp_path, setup):
    ends = []
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        model = SETUPS[setup]()
        start = copy.deepcopy(model)
        if checkpoint and setup in ("lora", "named"):  # the callback finds them in the checkpoint
            stiefel.unconstrain(model)
        optimizer = (
            (stiefel.StiefelAdamW, {"lr": 0.02, "module": model}) if setup == "ours" else None
        )
        run = trainer(model, tmp_path, optimizer=optimizer, gradient_accumulation_steps=2)
        run.train(checkpoint)
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    bound = 1e-2 if setup == "bfloat16" else 1e-5
    for name in stiefel.residuals(start):
        assert orthogonality_error(model.get_parameter(name)) <= bound
        assert not torch.equal(model.get_parameter(name), start.get_parameter(name))
    logged = [row["stiefel/residual"] for row in run.state.log_history]
    assert len(logged) == 4 and 0 < max(logged) <= bound
    assert run.args.max_grad_norm == 1


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_counts_the_tangent_part_and_loggers_see_the_residual(tmp_path, scaled):
    model = stiefel.constrain(gpt().requires_grad_(False), "*.0.attn.c_proj.weight")
    weight = model.transformer.h[0].attn.c_proj.weight.requires_grad_()
    weight.register_hook(lambda g: g + 100 * weight.detach())  # a large normal part
    start, seen = weight.detach().clone(), []

    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(set(logs))

    options = {"optim": "sgd", "max_steps": 1, "max_grad_norm": 1e-2, "learning_rate": 0.5}
    run = trainer(model, tmp_path, [Logger(), StiefelCallback()], **options)
    if scaled:  # as float16 is on a GPU
        run.accelerator.scaler, run.accelerator.native_amp = torch.GradScaler("cpu"), True
        run.accelerator.state._mixed_precision = "fp16"
        # Transformers 5.0 to 5.2 take the norm, and so undo the scaling, only if they clip.
        run._get_grad_norm = lambda model, grad_norm: grad_norm
    run.train()
    # On a square matrix, the canonical gradient is twice the tangent part.
    assert (weight - start).norm().item() == pytest.approx(2 * 0.5 * 1e-2, rel=1e-2)
    assert "stiefel/residual" in seen[-1]


def test_constraints_travel_with_a_whole_model(tmp_path):
    model = stiefel.constrain(gpt(), PATTERN, stiefel.Stiefel("qr"))
    trainer(model, tmp_path).save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    trainer(loaded, tmp_path).train()
    assert stiefel.get_constraints(loaded) == stiefel.get_constraints(model)
    assert max(stiefel.residuals(loaded).values()) <= 1e-5

    headless = keep_constraints(transformers.AutoModel.from_pretrained(tmp_path / "saved"))
    assert list(stiefel.residuals(headless)) == [f"h.{i}.attn.c_proj.weight" for i in range(2)]
    twin = keep_constraints(stiefel.unconstrain(copy.deepcopy(headless), "h.0.*"))
    twin.save_pretrained(tmp_path / "again")
    config = json.loads((tmp_path / "again" / "config.json").read_text())
    assert list(config["stiefel_constraints"]["constraints"]) == ["h.1.attn.c_proj.weight"]


def test_constraints_travel_with_an_adapter(tmp_path):
    model, folder = SETUPS["lora"](), tmp_path / "adapter"
    keep_constraints(model).save_pretrained(folder)
    as_before(folder)

    def load():
        return peft.PeftModel.from_pretrained(gpt(), folder, is_trainable=True)

    assert stiefel.get_constraints(keep_constraints(load(), folder)) == stiefel.get_constraints(
        model
    )
    with pytest.raises(ValueError, match=r"no constrained parameter.*StiefelCallback\(folder\)"):
        trainer(load(), tmp_path).train()
    trainer(loaded := load(), tmp_path, [StiefelCallback(folder)]).train()
    assert len(stiefel.residuals(loaded)) == 2 and max(stiefel.residuals(loaded).values()) <= 1e-5
    with pytest.raises(ValueError, match="none of the parameters that were constrained"):
        keep_constraints(gpt(), folder)
    with pytest.raises(FileNotFoundError, match="has neither"):
        keep_constraints(load(), tmp_path / "elsewhere")


@pytest.mark.filterwarnings("error:.*(constrain|Unexpected keyword)")
@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("by", ["PeftModel", "AutoPeftModel", "Transformers"])
def test_an_adapter_needs_no_folder_though_its_base_has_constraints(tmp_path, task, by):
    keep_constraints(stiefel.constrain(gpt(), PATTERN)).save_pretrained(tmp_path / "base")

    def base():
        return keep_constraints(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base"))

    def load(folder):
        if by == "AutoPeftModel":
            auto = peft.AutoPeftModelForCausalLM if task else peft.AutoPeftModel
            return auto.from_pretrained(folder, "mine", is_trainable=True)
        if by == "PeftModel":
            return peft.PeftModel.from_pretrained(base(), folder, "mine", is_trainable=True)
        (model := base()).load_adapter(str(folder), "mine", is_trainable=True)
        return model

    first = peft.get_peft_model(base(), lora_config(r=4, task_type=task))
    keep_constraints(stiefel.constrain(first, "*.lora_A.*")).save_pretrained(tmp_path / "adapter")
    trainer(model := load(tmp_path / "adapter"), tmp_path / "run", max_steps=2).train()
    factors = [p for name, p in model.named_parameters() if "lora_A" in name]
    before = [p for name, p in first.named_parameters() if "lora_A" in name]
    assert max(map(orthogonality_error, factors)) <= 1e-5
    assert len(factors) == 2 and not any(map(torch.equal, factors, before))

    keep_constraints(stiefel.unconstrain(model, "*.lora_A.*")).save_pretrained(tmp_path / "free")
    free = tmp_path / "free" / ("" if by == "Transformers" else "mine")
    loaded = keep_constraints(peft.PeftModel.from_pretrained(base(), free))
    assert not any("lora" in name for name in stiefel.residuals(loaded))


@pytest.mark.parametrize("target", ["c_attn", "attn.c_proj"])
def test_merging_an_adapter_keeps_the_constraints_that_its_base_was_saved_with(tmp_path, target):
    keep_constraints(stiefel.constrain(gpt(), PATTERN)).save_pretrained(tmp_path / "base")
    base = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=[target], fan_in_fan_out=True)
    model = stiefel.constrain(peft.get_peft_model(base, config), "*.lora_A.*")
    trainer(model, tmp_path / "run", max_steps=3).train()
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        loaded = keep_constraints(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"))
    assert constrained_names(loaded) == constrained_names(stiefel.constrain(gpt(), PATTERN))
    for words in ("will project it once it is loaded", "has been projected"):
        assert any(words in str(w.message) for w in caught) == (target != "c_attn")


def test_a_wrapped_backbone_whose_manifold_is_not_defined_is_told_of():
    backbone, spec = gpt(), stiefel.get_constraints(stiefel.constrain(gpt(), PATTERN))
    for entry in spec["constraints"].values():
        entry["manifold"] = "elsewhere.Manifold"
    backbone.config.stiefel_constraints = spec
    with pytest.warns(UserWarning, match="c_proj.* was saved constrained, and will train free"):
        warn_of_unrestored(torch.nn.ModuleList([backbone]))


def test_a_loaded_backbone_that_is_unfrozen_in_the_middle_of_training(tmp_path):
    keep_constraints(stiefel.constrain(gpt(), PATTERN)).save_pretrained(tmp_path)
    backbone = transformers.GPT2Model.from_pretrained(tmp_path).requires_grad_(False)
    model = keep_constraints(torch.nn.ModuleList([backbone, stiefel.nn.OrthogonalLinear(16, 4)]))
    optimizer = stiefel.enforce(torch.optim.AdamW(model.parameters()), model)

    def step():
        model[1](backbone(TOKENS).last_hidden_state).sin().sum().backward()
        optimizer.step()

    with warnings.catch_warnings(action="error"):
        step(), step(), step()
    backbone.requires_grad_()
    with pytest.warns(UserWarning, match=r"^0\.h\.0\.attn\.c_proj.*saved constrained.*keep_con"):
        step(), step()


def test_adapters_that_share_a_config_save_their_own_constraints(tmp_path):
    model = peft.get_peft_model(gpt(), config := lora_config(r=4))
    model.add_adapter("b", config)
    keep_constraints(stiefel.constrain(model, "*.lora_A.b.*")).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path)
    loaded.load_adapter(tmp_path / "b", "b")
    assert constrained_names(keep_constraints(loaded)) == ["c_attn.lora_A.b.weight"] * 2


@pytest.mark.filterwarnings("ignore:.*(changes the model|PiSSA|found no constraint)")
def test_a_converted_pissa_adapter_gives_the_model_that_was_saved(tmp_path):
    model = peft.get_peft_model(gpt(), lora_config(r=4, init_lora_weights="pissa")).eval()
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(start := str(tmp_path / "start"))
    expected = keep_constraints(stiefel.constrain(model, "*.lora_A.*"))(TOKENS).logits
    model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=start)
    loaded = keep_constraints(peft.PeftModel.from_pretrained(gpt(), tmp_path / "end"))
    torch.testing.assert_close(loaded(TOKENS).logits, expected)


@pytest.mark.parametrize("setup", ["whole", "lora"])
def test_saving_says_if_it_drops_the_constraints(tmp_path, setup):
    model = SETUPS[setup]()
    with pytest.warns(UserWarning, match="dropping this model's constraints.*keep_constraints"):
        model.save_pretrained(tmp_path / "without")
    with warnings.catch_warnings(record=True, action="always") as caught:
        keep_constraints(model).save_pretrained(tmp_path / "with")
    assert not any("dropping" in str(w.message) for w in caught)


def test_an_adapters_config_that_is_reused_for_other_layers(tmp_path):
    keep_constraints(SETUPS["lora"]()).save_pretrained(tmp_path)
    config = peft.LoraConfig.from_pretrained(tmp_path)
    config.target_modules = ["c_fc"]
    model = stiefel.constrain(peft.get_peft_model(gpt(), config), "*.lora_A.*")
    with pytest.warns(UserWarning, match="'default' has not been constrained.*c_attn"):
        keep_constraints(model)


def test_saved_constraints_that_a_wrapper_would_lose_are_told_of(tmp_path):
    keep_constraints(stiefel.constrain(gpt(), "*.attn.c_proj.weight")).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = peft.get_peft_model(loaded, lora_config(modules_to_save=["attn.c_proj"]))
    stiefel.constrain(model, "*.lora_A.*.weight")
    with pytest.warns(UserWarning, match=r"c_proj\.weight of the GPT2\w+ was saved constrained"):
        trainer(model, tmp_path / "run").train()


def constrained_names(model):
    return [name.split(".attn.")[1] for name in stiefel.get_constraints(model)["constraints"]]


def test_a_wrapped_model_saves_plain_names(tmp_path):
    model = gpt()
    model.transformer.h[0].attn = checkpoint_wrapper(model.transformer.h[0].attn)
    compiled = stiefel.constrain(torch.compile(model, backend="eager"), PATTERN)
    trainer(compiled, tmp_path).save_model(tmp_path)
    spec = stiefel.get_constraints(SETUPS["whole"]())
    loaded = type(model)(transformers.AutoConfig.from_pretrained(tmp_path))
    loaded.load_state_dict(model.state_dict())  # the trainer's own file has the compiler's prefix
    assert loaded.config.stiefel_constraints == spec
    assert stiefel.get_constraints(keep_constraints(torch.compile(loaded, backend="eager"))) == spec


@pytest.mark.filterwarnings("error:.*(projected|lacks the|taken to be)")
@pytest.mark.parametrize("by", ["PeftModel", "add_adapter"])
def test_an_adapter_loads_under_any_name_and_by_either_library(tmp_path, by):
    if by == "PeftModel":  # "attn" is a layer's name too
        model, folder = lora(gpt(), "attn"), tmp_path / "attn"
        model.add_adapter("other", lora_config())
    else:
        model, folder = gpt(), tmp_path
        model.add_adapter(lora_config(), "other")
        model.add_adapter(lora_config(), "attn")
    keep_constraints(stiefel.constrain(model, "*.lora_A.*")).save_pretrained(tmp_path)

    loaded = keep_constraints(peft.PeftModel.from_pretrained(gpt(), folder), folder)
    assert constrained_names(loaded) == ["c_attn.lora_A.default.weight"] * 2
    loaded.load_adapter(folder, "second")
    with pytest.raises(ValueError, match=r"no adapter 'attn'.*adapter_name"):
        keep_constraints(loaded, folder)
    keep_constraints(stiefel.unconstrain(loaded), folder, adapter_name="second")
    assert constrained_names(loaded) == ["c_attn.lora_A.second.weight"] * 2
    (loaded := gpt()).load_adapter(str(folder), "third")
    assert constrained_names(keep_constraints(loaded, folder)) == ["c_attn.lora_A.third.weight"] * 2
    if by == "PeftModel":  # the folder above them serves all
        assert len(constrained_names(keep_constraints(stiefel.unconstrain(model), tmp_path))) == 4


def test_a_guess_of_the_adapter_is_said_and_an_old_file_loads(tmp_path):
    model = keep_constraints(SETUPS["lora"]())
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "second")
    with pytest.warns(UserWarning, match="taken to be 'default'"):
        keep_constraints(model, tmp_path)
    spec = stiefel.get_constraints(stiefel.constrain(model, "*.lora_A.*"))
    old = {f"_orig_mod.{name}": entry for name, entry in spec["constraints"].items()}
    (tmp_path / "stiefel_constraints.json").write_text(json.dumps(spec | {"constraints": old}))
    assert stiefel.get_constraints(keep_constraints(stiefel.unconstrain(model), tmp_path)) == spec


def test_the_rank_of_adalora_may_reach_zero(tmp_path):
    model = peft.get_peft_model(gpt(), lora_config(peft.AdaLoraConfig, init_r=3, total_step=9))
    with warnings.catch_warnings(action="error"):  # its E is zero
        keep_constraints(stiefel.constrain(model, "*.lora_[AB].*"))
    ranks = {0: [False] * 3, 1: [True, False, True]}
    pattern = {f"transformer.h.{i}.attn.c_attn.lora_E.default": ranks[i] for i in ranks}
    model.peft_config["default"].rank_pattern = pattern
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(gpt(), tmp_path, is_trainable=True)
    a = loaded.transformer.h[1].attn.c_attn.lora_A["default"]
    start = a.detach().clone()
    trainer(loaded, tmp_path, [StiefelCallback(tmp_path)], max_steps=2).train()
    assert len(stiefel.residuals(loaded)) == 2
    assert orthogonality_error(a) <= 1e-5 and not torch.equal(a, start)


@pytest.mark.parametrize(
    ("start", "factor", "changes"),
    [
        (True, "A", False),
        ("pissa", "A", True),
        ("pissa", "B", True),
        ("olora", "A", True),
        ("olora", "B", False),
    ],
)
def test_constraining_a_factor_says_if_it_changes_the_model(start, factor, changes):
    layers = torch.nn.Sequential(torch.nn.Linear(6, 6))
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start)
    model, x = peft.get_peft_model(layers, config), torch.randn(4, 6)
    before = model(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        stiefel.constrain(model, f"*.lora_{factor}.*")
    assert torch.allclose(model(x), before, atol=1e-5) != changes
    assert ["changes the model" in str(w.message) for w in caught] == [True] * changes


class Custom(transformers.GPT2PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.layer = stiefel.nn.OrthogonalLinear(8, 8)
        self.post_init()
        stiefel.project_(self)


def test_one_line_keeps_our_layers_orthogonal_through_post_init(tmp_path):
    model = Custom(gpt().config)
    assert orthogonality_error(model.layer.weight) <= 1e-5
    model.save_pretrained(tmp_path)
    loaded = Custom.from_pretrained(tmp_path)
    assert torch.equal(loaded.layer.weight, model.layer.weight)
    assert list(stiefel.residuals(loaded)) == ["layer.weight"]


def test_a_merged_model_loads_as_a_plain_one(tmp_path):
    model = stiefel.nn.rotate(gpt(), ["*.c_attn", "*.c_fc"], 5, "both")
    trainer(model, tmp_path, max_steps=2).train()
    expected = model.eval()(TOKENS).logits
    stiefel.nn.merge(model).save_pretrained(tmp_path / "merged")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(keep_constraints(loaded)(TOKENS).logits, expected)


@pytest.mark.parametrize("enforces_first", [False, True])
def test_accelerate_accumulates_saves_and_resumes(tmp_path, enforces_first):
    ends = []
    for resumes in (False, True):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
        model = stiefel.constrain(gpt(), PATTERN)
        opt = torch.optim.AdamW(model.parameters(), 0.02)
        model, opt = accelerator.prepare(
            model, stiefel.enforce(opt, model) if enforces_first else opt
        )
        assert enforces_first or stiefel.enforce(opt, model) is opt
        for step in range(4 * resumes, 8):
            if step == 4:
                (accelerator.load_state if resumes else accelerator.save_state)(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(TOKENS[step::8], labels=TOKENS[step::8]).loss)
                opt.step()
                opt.zero_grad()
        ends.append(model.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert orthogonality_error(model.transformer.h[0].attn.c_proj.weight) <= 1e-5
