"""What we compute for each of the tensors that references/check_nemo.py takes from NeMo."""

import torch

from zoo.decoding.search import Options, Request, search
from zoo.models.heads import CTC, Classifier, Seq2Seq


@torch.no_grad()
def our_outputs(model, waveform, expected):
    encoded, frames = getattr(model, "encoder", model)(waveform[None])
    found = {"encoder": encoded[0, : frames[0]]}
    if isinstance(model, CTC):
        found["log_probs"] = model(waveform[None])[0][0, : frames[0]].log_softmax(-1)
    if isinstance(model, Classifier):
        found |= {"logits": model(waveform[None])[0], "embedding": model.embed(waveform[None])[0]}
    if isinstance(model, Seq2Seq):
        found["decoder_log_probs"] = model(waveform[None], expected["beam_1"][None, :-1])[0].log_softmax(-1)
        for beam in (int(name[5:]) for name in expected if name.startswith("beam_")):
            found[f"beam_{beam}"] = torch.tensor(searched(model, waveform, beam))
    return found


def searched(model, waveform, beam):
    config = model.config
    ends = {config.end_id, *([model.tokenizer.processor.pad_id()] if beam > 1 else [])}
    request = Request((config.start_id,), config.search_limit - (beam == 1))
    options = Options(beam=beam, length_penalty=0, finished_compete=True)
    found = search(lambda *x: model.output(model.decoder(*x)), *model.encode(waveform[None]), [request], ends, options)
    return [config.start_id, *found[0][0].ids]
