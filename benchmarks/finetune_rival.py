"""Fine-tunes SigLIP 2 with sentence-transformers' trainer, for a fixed amount of CPU time. finetune.py runs it.

The rival gets what its documentation advises for pairs: the multiple negatives ranking loss in both directions,
batches without duplicates, and bf16 where the CPU has it. It also gets tern's temperature, and the lower-casing and
padding that SigLIP was trained with. Only its training steps are charged to its time, and not loading or validation.
"""

import argparse
import csv
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

import tern
from tern.runtime.devices import autocast_dtype

MODEL = "google/siglip2-base-patch16-224"
BATCH_SIZE = 32
TEMPERATURE = 0.015
WARMUP = 0.1
LORA_LAYERS = ["q_proj", "k_proj", "v_proj", "fc1", "fc2"]
DTYPE = autocast_dtype("fastest", torch.device("cpu"))  # emulated bf16 would be far slower than fp32


def read_split(table: Path, split: str) -> dict[str, list[str]]:
    """The columns `caption` and `image` of one split. The photos lie in `images`, beside the table."""
    with table.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    return {
        "caption": [row["caption"].lower() for row in rows],
        "image": [str(table.parent / "images" / row["image"]) for row in rows],
    }


def mean_recall(model: SentenceTransformer, pairs: dict[str, list[str]], dtype: torch.dtype) -> float:
    """rsum / 6, where a caption is right only for its own photo, as under `protocol=paired`."""
    texts, text_of_caption = np.unique(pairs["caption"], return_inverse=True)
    photos, photo_of_caption = np.unique(pairs["image"], return_inverse=True)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        text_vectors = model.encode(texts.tolist(), convert_to_tensor=True)
        photo_vectors = model.encode(photos.tolist(), convert_to_tensor=True, batch_size=8)
    scores = model.similarity(text_vectors.float(), photo_vectors.float()).numpy()
    return tern.evaluate(scores[text_of_caption], photo_of_caption)["rsum"] / 6


class TimeBudget(TrainerCallback):
    """Stops training once its time is spent. Validates at even intervals, and keeps the best weights."""

    def __init__(self, model: SentenceTransformer, val: dict[str, list[str]], minutes: float, validations: int) -> None:
        self.model = model
        self.val = val
        self.seconds = 60 * minutes
        self.validations = validations
        self.spent = 0.0  # the fraction of the time
        self.val_figures: list[float] = []
        self.best_weights: dict[str, torch.Tensor] = {}

    def learning_rate_factor(self, _: int) -> float:
        """The trainer's usual linear warm-up and decay, by time, since the number of steps is not known beforehand."""
        return max(min(self.spent / WARMUP, (1 - self.spent) / (1 - WARMUP)), 0)

    def on_train_begin(self, *_, **__) -> None:
        self.step_began = time.process_time()

    def on_step_end(self, _, __, control, **___) -> None:
        self.spent += (time.process_time() - self.step_began) / self.seconds
        if self.spent * self.validations >= len(self.val_figures) + 1:
            figure = mean_recall(self.model, self.val, DTYPE)
            if figure > max(self.val_figures, default=0):
                self.best_weights = {name: weight.clone() for name, weight in self.model.state_dict().items()}
            self.val_figures.append(figure)
        control.should_training_stop = self.spent >= 1
        self.step_began = time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--tuning", choices=("full", "lora"), required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--validations", type=int, default=1)
    parser.add_argument("--test", action="store_true", help="score the best weights on the test split")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = SentenceTransformer(MODEL, device="cpu")
    model[0].processing_kwargs = {"text": {"padding": "max_length", "max_length": 64}}
    if arguments.tuning == "lora":
        model.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=LORA_LAYERS))
    loss = MultipleNegativesRankingLoss(
        model, scale=1 / TEMPERATURE, directions=("query_to_doc", "doc_to_query"), partition_mode="per_direction"
    )
    budget = TimeBudget(model, read_split(arguments.table, "val"), arguments.minutes, arguments.validations)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=arguments.lr, weight_decay=0, fused=True)
    with TemporaryDirectory() as folder:
        settings = SentenceTransformerTrainingArguments(
            folder,
            per_device_train_batch_size=BATCH_SIZE,
            batch_sampler="no_duplicates",
            num_train_epochs=1000,  # the time ends it
            use_cpu=True,
            bf16=DTYPE is torch.bfloat16,
            save_strategy="no",
            logging_steps=10,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = SentenceTransformerTrainer(
            model,
            settings,
            Dataset.from_dict(read_split(arguments.table, "train")),
            loss=loss,
            callbacks=[budget],
            optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, budget.learning_rate_factor)),
        )
        trainer.train()

    result = {"steps": trainer.state.global_step, "val": max(budget.val_figures), "validations": budget.val_figures}
    if arguments.test:
        model.load_state_dict(budget.best_weights)
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # ends the trainer's autocast
        result["test"] = mean_recall(model, read_split(arguments.table, "test"), torch.float32)
    arguments.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
