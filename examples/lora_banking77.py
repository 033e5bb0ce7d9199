"""Fine-tunes a Hugging Face text model with LoRA under DP-SGD, on the tokenizer's own batches.

    pip install transformers peft
    python examples/lora_banking77.py FOLDER [--model NAME_OR_FOLDER] [--epsilon 8] [--epochs 2]

FOLDER holds `train.csv` and `test.csv` of Banking77 (Casanueva et al. 2020, PolyAI; CC BY 4.0).

This shows a module and a loader of your own under a stock Trainer. For a good private classifier of these queries, use
examples/banking77.yaml: a linear head on the frozen encoder is far more accurate, and far quicker.
"""

import argparse
import csv
import warnings
from pathlib import Path

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    DataCollatorWithPadding,
)

from fl_lightning.callbacks import DPSGD

# Lightning gives these two for any Trainer. Data in memory needs no workers, and the second is about its own code.
warnings.filterwarnings("ignore", ".*does not have many workers")
warnings.filterwarnings("ignore", ".*LeafSpec", module="lightning")


class Intents(L.LightningModule):
    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        encoder = AutoModel.from_pretrained(name, num_labels=classes, attn_implementation="eager")
        # Only the encoder is pretrained. The classifier's last layer is new.
        model = AutoModelForSequenceClassification.from_config(encoder.config)
        setattr(model, model.base_model_prefix, encoder)
        self.model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))

    def training_step(self, batch: BatchEncoding, batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: BatchEncoding, batch_idx: int) -> None:
        right = self.model(**batch).logits.argmax(1) == batch["labels"]
        self.log("val_accuracy", right.float().mean(), batch_size=len(right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], lr=0.01)


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()

    train, test = read(arguments.folder / "train.csv"), read(arguments.folder / "test.csv")
    # The classes come from the held-out file, so that the private one decides nothing about the model's shape.
    classes, tokenizer = sorted({row["category"] for row in test}), AutoTokenizer.from_pretrained(arguments.model)

    def loader(rows: list[dict[str, str]]) -> DataLoader:
        records = [
            {**tokenizer(row["text"], truncation=True, max_length=32), "label": classes.index(row["category"])}
            for row in rows
        ]
        return DataLoader(records, batch_size=256, collate_fn=DataCollatorWithPadding(tokenizer))

    dp = DPSGD(target_epsilon=arguments.epsilon, clip=1.0)
    trainer = L.Trainer(max_epochs=arguments.epochs, callbacks=[dp], logger=False, enable_checkpointing=False)
    trainer.fit(Intents(arguments.model, len(classes)).train(), DPSGD.poisson(loader(train)), loader(test))
    print(f"accuracy {trainer.callback_metrics['val_accuracy']:.3f} at epsilon {dp.epsilon:.2f}")


if __name__ == "__main__":
    main()
