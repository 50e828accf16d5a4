"""Check our outputs for a .nemo file against NeMo's. Needs both in one environment.

python tests/references/check_nemo.py MODEL.nemo [CLIP...]

NeMo treats a clip's edges by the rules of the installed release, so ours follow those for this check.
"""

import argparse
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import nemo
import sentencepiece
import torch
from nemo.collections.asr import modules
from nemo.collections.asr.parts.utils.slu_utils import SequenceGenerator
from omegaconf import OmegaConf

HERE = Path(__file__).parent
RELEASE = tuple(map(int, nemo.__version__.split(".")[:2]))
BEAMS = (1, 4, 32)


class Original(torch.nn.Module):
    """NeMo's own modules, put together here because its recent releases cannot restore an old SLU model."""

    def __init__(self, path):
        super().__init__()
        with tarfile.open(path) as archive:
            files = {Path(member.name).name: member for member in archive}
            self.config = OmegaConf.create(archive.extractfile(files["model_config.yaml"]).read().decode())
            weights = torch.load(archive.extractfile(files["model_weights.ckpt"]), "cpu", weights_only=True)
            pieces = [archive.extractfile(files[name]).read() for name in files if name.endswith("tokenizer.model")]

        self.kind = next((k for k in ("SLU", "CTC", "SpeakerLabel") if k in self.config.target), "encoder")
        self.preprocessor, self.encoder = self.part("preprocessor", modules), self.part("encoder", modules)
        if self.kind == "SLU":
            from nemo.collections.asr.modules import transformer

            self.tokenizer = sentencepiece.SentencePieceProcessor(model_proto=pieces[0])
            self.embedding, self.decoder = self.part("embedding", transformer), self.part("decoder", transformer)
            self.classifier = token_head(self.config.decoder.hidden_size, len(self.tokenizer))
            head = "classifier.mlp." if hasattr(self.classifier, "mlp") else "classifier."
            weights = {
                name.replace("classifier.mlp.", "classifier.").replace("classifier.", head): x
                for name, x in weights.items()
            }
        elif self.kind != "encoder":
            self.decoder = self.part("decoder", modules)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.eval()

    def part(self, name, home):
        options = OmegaConf.to_container(self.config[name], resolve=True)
        return getattr(home, options.pop("_target_").rpartition(".")[2])(**options)

    def encode(self, waveform):
        features, frames = self.preprocessor(input_signal=waveform[None], length=torch.tensor([len(waveform)]))
        return self.encoder(audio_signal=features, length=frames)

    def search(self, encoded, frames, beam, limit=None):
        ids = argparse.Namespace(**{name: getattr(self.tokenizer, name)() for name in ("pad_id", "bos_id", "eos_id")})
        limit = limit or self.config.sequence_generator.get("max_sequence_length", 512)
        options = {"type": "beam" if beam > 1 else "greedy", "beam_size": beam, "max_sequence_length": limit}
        generator = SequenceGenerator(OmegaConf.create(options), self.embedding, self.decoder, self.classifier, ids)
        found = generator(encoded.mT, torch.arange(encoded.shape[2])[None] < frames[:, None])
        found = (found[0] if isinstance(found, tuple) else found)[0].tolist()
        stops = (ids.eos_id, ids.pad_id) if beam > 1 else (ids.eos_id,)
        return found[: next((place + 1 for place, token in enumerate(found) if token in stops), len(found))]

    @torch.no_grad()
    def outputs(self, waveform, target=None):
        """`target` are the decoder's input ids, by default those of its greedy search."""
        encoded, frames = self.encode(waveform)
        found = {"encoder": encoded[0, :, : frames[0]].T}
        if self.kind == "CTC":
            found["log_probs"] = self.decoder(encoder_output=encoded)[0, : frames[0]]
        if self.kind == "SpeakerLabel":
            logits, embedding = self.decoder(encoder_output=encoded, length=frames)
            found |= {"logits": logits[0], "embedding": embedding[0]}
        if self.kind == "SLU":
            found |= {f"beam_{beam}": torch.tensor(self.search(encoded, frames, beam)) for beam in BEAMS}
            target, memory = (found["beam_1"][:-1] if target is None else target.long())[None], found["encoder"][None]
            states = self.decoder(self.embedding(target), torch.ones_like(target), memory, torch.ones(memory.shape[:2]))
            states = states[0] if isinstance(states, tuple) else states
            found["decoder_log_probs"] = self.classifier(hidden_states=states)[0]
        return found


def token_head(width, classes):
    if RELEASE >= (1, 17):
        from nemo.collections.asr.parts.submodules.token_classifier import TokenClassifier as Head
    else:
        from nemo.collections.common.parts import MultiLayerPerceptron as Head
    return Head(hidden_size=width, num_classes=classes, num_layers=1)


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    from nemo_outputs import our_outputs

    import zoo

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("clips", nargs="*", default=[HERE.parents[1] / "samples" / "command.wav"])
    args = parser.parse_args()
    original, model, agree = Original(args.model), zoo.load(args.model), True

    loaded = getattr(model, "encoder", model)
    if loaded.config.old_edges != (RELEASE < (2, 5)):
        print(
            f"Note: the file's nemo_version has other edge rules than NeMo {nemo.__version__}, whose rules are checked."
        )
    encoder = zoo.models.conformer.Conformer(replace(loaded.config, old_edges=RELEASE < (2, 5))).eval()
    encoder.load_state_dict(loaded.state_dict())
    loaded.features, loaded.subsampling = encoder.features, encoder.subsampling
    for clip in args.clips:
        waveform = zoo.audio.read(clip, encoder.sample_rate)
        expected = original.outputs(waveform)
        for name, found in our_outputs(zoo.runtime.pack(model), waveform, expected).items():
            gap = float((found - expected[name]).abs().max()) if found.shape == expected[name].shape else torch.inf
            agree &= gap < 1e-3
            print(f"{clip}  {name:<18} {'agrees' if gap < 1e-3 else 'DIFFERS'}  (by {gap:.1e})")
    sys.exit(not agree)
