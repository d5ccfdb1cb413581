# A small GPT that learns dtrain's README, byte by byte. Set data.path to any text.
name: gpt
data: {format: tokens, path: ../README.md, context: 128}
model: {name: gpt, width: 128, depth: 4, heads: 4}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.1}
schedule: {name: cosine, warmup_epochs: 1}
train: {epochs: 20, batch_size: 16, clip_grad_norm: 1}
eval: {every_epochs: 5}
