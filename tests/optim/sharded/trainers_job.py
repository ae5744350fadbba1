"""Run by test_distributed.py: Accelerate and both callbacks on two ranks match a single process."""

import gc
import os
import weakref

import accelerate
import lightning
import torch
from distributed_job import OPTIMIZERS, batches, launch, network, shard, train, weights
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import stiefel
from stiefel.integrations.lightning import StiefelCallback as LightningCallback
from stiefel.integrations.transformers import StiefelCallback as TransformersCallback


def assert_as_alone(model, make):
    alone = network(0)
    train(alone, make(alone), batches()[0])
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-7)
    assert max(stiefel.residuals(model).values()) < 1e-12


def choose_fsdp2(accelerator):
    """Accelerate chooses FSDP only on an accelerator, though its code for it runs on the CPU."""
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)


def check_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    choose_fsdp2(accelerator)
    makers = [
        OPTIMIZERS["adam"],
        OPTIMIZERS["enforced"],
        lambda model: stiefel.StiefelSGD(stiefel.param_groups(model), 0.05),
        lambda model: stiefel.StiefelAdamW(model.parameters(), 0.02, module=model),
    ]
    for make in makers:
        model = network(0)
        whole = weakref.ref(model[0].weight)
        model, opt = accelerator.prepare(model, make(model))
        train(model, opt, batches()[1])
        assert hasattr(model[0].weight, "device_mesh")
        assert_as_alone(model, make)
        gc.collect(0)
        assert whole() is None
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def loss_of(layers, x):
    return (layers(x).sin() - 0.5).square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network(0)

    def forward(self, x):
        return {"loss": loss_of(self.layers, x)}


def check_transformers(root, sharded):
    model = Model()
    args = TrainingArguments(
        root / "transformers",
        per_device_train_batch_size=6,
        max_steps=2,
        optim="adamw_torch",
        learning_rate=0.02,
        max_grad_norm=0.2,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=[{"x": row} for row in batches()[0]],
        callbacks=[TransformersCallback()],
    )
    if sharded:
        choose_fsdp2(trainer.accelerator)
        trainer.is_fsdp_enabled = True
    trainer.train()
    assert isinstance(trainer.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
    assert trainer.state.log_history[0]["stiefel/residual"] < 1e-12
    assert_as_alone(
        model.layers, lambda m: stiefel.enforce(torch.optim.Adam(m.parameters(), 0.02), m)
    )


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network(0)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            shard(self.layers, self.device_mesh["data_parallel"])

    def training_step(self, x):
        return loss_of(self.layers, x)

    def validation_step(self, x):  # which leaves FSDP's copies in the modules
        self.layers(x)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)


def check_lightning(root, strategy):
    model, data = Module(), DataLoader(batches()[0], 6)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_epochs=2,
        gradient_clip_val=0.2,
        log_every_n_steps=1,
        callbacks=[LightningCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data, data)
    assert trainer.callback_metrics["stiefel/residual"] < 1e-12
    trainer.save_checkpoint(root / type(strategy).__name__)
    assert_as_alone(model.layers, OPTIMIZERS["enforced"])


def on_two_ranks(root):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    check_accelerate()
    check_transformers(root, sharded=False)
    check_lightning(root, DDPStrategy())
    check_lightning(root, ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))
    check_transformers(root, sharded=True)


if __name__ == "__main__":
    launch(on_two_ranks, 2)
