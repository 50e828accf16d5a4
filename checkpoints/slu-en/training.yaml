init: openai/whisper-base
adapter_rank: 48
transcribe: true
cache: true
speeds: [0.85, 0.9, 0.95, 1, 1.05, 1.1]
room_share: 0.3
noise_share: 0.5
noise_decibels: [5, 30]
epochs: 2
batch_size: 16
learning_rate: 1.5e-3
warmup: 0.03
precision: bfloat16
evaluate_every: 720
average: 1
