"""One contender of training.py, in a process of its own: `training_engines.py NAME FOLDER`.

A step is the forward and backward passes, clipping and fused AdamW, in float32, with the model's own dropout.
Layer drop is off, as it would give the contenders different work.
"""

import sys
from pathlib import Path

import torch
from contenders import serve
from torch.nn.utils.rnn import pad_sequence

MODELS = {"ctc": "facebook/wav2vec2-base-960h", "nlu": "google/flan-t5-small"}


def started(task, manifest, folder):
    from zoo_train.folder import RunFolder
    from zoo_train.processes import Processes
    from zoo_train.recipes import RECIPES
    from zoo_train.settings import resolve

    options = {"train": manifest, "init": MODELS[task], "model_options": {"layer_drop": 0} if task == "ctc" else {}}
    recipe, run = RECIPES[task](resolve(task, None, None, options)), RunFolder(folder, Processes(torch.device("cpu")))
    run.scratch.mkdir(parents=True, exist_ok=True)
    corpus, _ = recipe.read(run.reader)
    recipe.build(corpus)
    return recipe, corpus, recipe.loader(corpus, run)


def zoo_engine(folder, task, manifest, classes):
    from zoo_train.data.batches import Batch
    from zoo_train.data.corpus import Example
    from zoo_train.optimizer import Optimizer
    from zoo_train.processes import Processes

    recipe = started(task, manifest, folder)[0]
    optimizer = Optimizer(recipe, Processes(torch.device("cpu")))
    recipe.prepare()

    def step(batch):
        optimizer.step([Batch([Example(*one) for one in batch["examples"]], batch["inputs"], batch["lengths"])], 0.1)
        return sum(weight.numel() for weight in optimizer.weights.values())

    return step


def transformers_engine(folder, task, manifest, classes):
    import transformers

    if task == "ctc":
        options = {"vocab_size": classes, "layerdrop": 0.0, "mask_time_min_masks": 0, "ctc_loss_reduction": "mean"}
        model = transformers.Wav2Vec2ForCTC.from_pretrained(MODELS[task], ignore_mismatched_sizes=True, **options)
        torch.nn.init.zeros_(model.wav2vec2.masked_spec_embed)  # the checkpoint has none
        model.freeze_feature_encoder()
    else:
        model = transformers.T5ForConditionalGeneration.from_pretrained(MODELS[task])
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    adam = torch.optim.AdamW(weights, 1e-5, fused=True)

    def step(batch):
        if task == "ctc":
            inputs = {"input_values": batch["inputs"]}  # this model is meant to have no attention mask
        else:
            sources = pad_sequence(list(map(torch.tensor, batch["sources"])), True)
            inputs = {"input_ids": sources, "attention_mask": sources != 0, "use_cache": False}
        loss = model(**inputs, labels=pad_sequence(list(map(torch.tensor, batch["labels"])), True, -100)).loss
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite()
        adam.step()
        adam.zero_grad()
        return sum(weight.numel() for weight in weights)

    return step


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    engine = zoo_engine if name == "speech-zoo" else transformers_engine
    serve(lambda: engine(folder, **torch.load(folder / "settings.pt")), lambda n: torch.load(folder / f"{n}.pt"))
