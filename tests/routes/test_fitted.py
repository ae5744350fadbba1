"""A trainer's resume restores the masks and gains that the script can't repeat."""

import pytest
import torch
from torch import nn

import stiefel

X = torch.randn(1, 4, generator=torch.Generator().manual_seed(0)).expand(16, 4)
OPTIMIZERS = [
    lambda m: torch.optim.AdamW(m.parameters(), 0.05),
    lambda m: stiefel.StiefelAdamW(stiefel.param_groups(m), 0.05),
]
pytestmark = pytest.mark.filterwarnings("error:.*is not on", "ignore:.*dataloader.*")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled = stiefel.constrain(nn.Linear(4, 6), gain="keep")  # which differs each time
        self.masked = stiefel.constrain(
            nn.Linear(6, 6), manifold=stiefel.SparseSupport(torch.eye(6))
        )
        self.sparse = stiefel.nn.SparseLinear(torch.eye(6))

    def forward(self, x):
        return {"loss": self.sparse(self.masked(self.scaled(x))).sin().sum()}

    def regrow(self, optimizer):
        mask = torch.eye(6).index_select(0, torch.tensor([0, 1, 2, 5, 3, 4]))
        for name in ("masked.weight", "sparse"):
            stiefel.set_support(self, name, mask, optimizer)


def assert_same(resumed, whole):
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert stiefel.get_constraints(resumed) == stiefel.get_constraints(whole)
    assert whole.masked.weight[3, 5] != 0


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_under_lightning(tmp_path, make):
    import lightning

    from stiefel.integrations.lightning import StiefelCallback

    class Module(Net, lightning.LightningModule):
        def training_step(self, x):
            if self.global_step == 1:
                self.regrow(self.optimizers())
            if self.global_step == 2:
                self.trainer.save_checkpoint(tmp_path / "two.ckpt")
            return self(x)["loss"]

        def configure_optimizers(self):
            return make(self)

    def fit(**options):
        settings = {"max_steps": 4, "accelerator": "cpu", "barebones": True}
        trainer = lightning.Trainer(callbacks=[StiefelCallback()], **settings)
        trainer.fit(model := Module(), torch.utils.data.DataLoader(X, 2), **options)
        return model

    whole = fit()
    assert_same(fit(ckpt_path=tmp_path / "two.ckpt"), whole)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_under_transformers(tmp_path, make):
    import transformers
    from accelerate.state import AcceleratorState

    from stiefel.integrations.transformers import StiefelCallback

    class Regrow(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            if state.global_step == 2:
                model.regrow(optimizer)

    def train(**options):
        settings = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
        transformers.Trainer(
            model := Net(),
            transformers.TrainingArguments(tmp_path, **settings),
            train_dataset=[{"x": x} for x in X],
            callbacks=[StiefelCallback(), Regrow()],
            optimizers=(make(model), None),
        ).train(**options)
        AcceleratorState._reset_state(True)
        return model

    whole = train()
    assert_same(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)
