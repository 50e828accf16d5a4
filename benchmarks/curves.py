"""Draw runs' figures side by side: `curves.py OUT.png TITLE:METRIC:RUN[,RUN...]...`. It needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

if __name__ == "__main__":
    output, *panels = sys.argv[1:]
    figure, axes = plt.subplots(2, len(panels), figsize=(3.2 * len(panels), 4.6), sharex="col", layout="constrained")
    for (above, below), panel in zip(axes.T, panels, strict=True):
        title, metric, runs = panel.split(":")
        for run in map(Path, runs.split(",")):
            rows = [json.loads(line) for line in (run / "zoo-train" / "metrics.jsonl").read_text().splitlines()]
            steps = [row["step"] for row in rows]
            above.plot(steps, [row["train"]["loss"] for row in rows], marker=".", label=run.name)
            below.plot(steps, [100 * row["dev"][metric] for row in rows], marker=".")
        above.set(title=title, ylabel="training loss", ylim=0)
        below.set(xlabel="step", ylabel=f"dev {metric.replace('cer', 'CER')}, %", ylim=0)
        above.legend()
    figure.savefig(output, dpi=80)
