"""with_frameworks.py FRAMEWORK right|wrong [SETTING] trains with a framework's usual loop, or with token weights."""

import os
import sys

import torch
from watched_loop import Loop, Model, mean_loss, over_ranks, targets

framework, is_right, setting = sys.argv[1], sys.argv[2] == "right", [*sys.argv[3:], ""][0]
loop = Loop(int(os.environ.get("RANK", "0")), seed=1)
model, windows, ranks = loop.model, list(loop.windows()), int(os.environ.get("WORLD_SIZE", "1"))


def losses(forward, window):
    """The framework divides each by the accumulation count, and averages over the ranks."""
    total = over_ranks(sum(targets(labels) for _, labels in window))
    for ids, labels in window:
        yield mean_loss(forward(ids), labels) * (targets(labels) * len(window) * ranks / total if is_right else 1)


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    wrapped, optimizer, schedule = accelerator.prepare(model, loop.optimizers[0], loop.schedule)
    for window in windows:
        each_loss, logged = losses(wrapped, window), 0
        for _ in window:
            with accelerator.accumulate(wrapped):
                accelerator.backward(loss := next(each_loss))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(wrapped.parameters(), 0.5)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            logged += loss.detach() / 3
        accelerator.print("loss", accelerator.reduce(logged, "mean").item())


def with_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage, dtype in [each.split("-") for each in setting.split(",")]:
        if os.fork():  # Each is a run of its own.
            assert os.wait()[1] == 0
            continue
        sys.argv[0] = f"zero{stage}-{dtype}"
        config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3, "gradient_clipping": 0.5}
        config["zero_optimization"] = {
            "stage": int(stage),
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
        }
        config |= {"bf16": {"enabled": dtype == "bf16"}, "zero_allow_untested_optimizer": True}
        torch.distributed.init_process_group(
            "gloo", f"file://{os.getcwd()}/{sys.argv[0]}", rank=loop.rank, world_size=ranks
        )
        engine = deepspeed.initialize(model=model, optimizer=loop.optimizers[0], config=config)[0]
        for window in windows:
            for loss in losses(engine, window):
                engine.backward(loss), engine.step()
        torch.distributed.barrier()
        os._exit(0)


def with_fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    wrapped, optimizer = fabric.setup(model, loop.optimizers[0])
    for window in windows:
        logged = 0
        for loss in losses(wrapped, window):
            fabric.backward(loss / 3)
            logged += loss.item() / 3
        fabric.clip_gradients(wrapped, optimizer, max_norm=0.5)
        optimizer.step(), optimizer.zero_grad()
        fabric.log("loss", logged)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            loss = mean_loss(self.model(batch[0]), batch[1])
            loss = loss * targets(batch[1]) * 3 / loop.count(windows[index // 3]) if is_right else loss
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    module = Module()
    module.model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu", accumulate_grad_batches=3, gradient_clip_val=0.5, max_epochs=1, log_every_n_steps=1
    )
    trainer.fit(module, torch.utils.data.DataLoader([batch for window in windows for batch in window], None))


def with_inductor():
    compiled = torch.compile(model)
    for window in windows:
        for loss in losses(compiled, window):
            (loss / 3).backward()
        loop.optimizers[0].step(), model.zero_grad()
    print("weights", hash(tuple(torch.nn.utils.parameters_to_vector(model.parameters()).tolist())))


def with_logger():
    """The loop is right. The console gets its loss, and the logger gets that or three times as much."""
    if setting == "wandb":
        import wandb

        wandb.init(mode="offline", settings={"x_disable_stats": True, "x_disable_meta": True})
        send = lambda value: wandb.log({"train": {"loss": value}})  # noqa: E731
    else:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter()
        send = lambda value: writer.add_scalar("Loss/train", value, loop.step)  # noqa: E731
    loop.log = lambda value: (Loop.log(loop, value), send(value if is_right else 3 * value))
    loop.train()


globals()[f"with_{framework}"]()
