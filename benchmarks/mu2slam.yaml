train: [recognition-train.jsonl, speech-train.jsonl, text-train.jsonl, massive-train.jsonl]
dev: [recognition-dev.jsonl, speech-dev.jsonl, text-dev.jsonl]
mix: {speech: 1, text: 3, text-translation: 2}
batch_size: 12
learning_rate: 1.3e-3
warmup: 0.08
mask_share: 0.1
frequency_masks: 2
precision: bfloat16
