# DINO on Fashion-MNIST: a small ViT learns without labels, and a k-NN vote judges its features.
name: dino
seed: 543
data:
  format: idx
  path: ../data/fashion-mnist
  augment: [resized_crop, flip, jitter]
  min_area: 0.7
  mean: 0.286
  std: 0.353
model: {name: vit, patch: 7, width: 64, depth: 2, heads: 4, drop_path: 0.1}
loss: {name: dino, outputs: 256, temperature: 0.1, teacher_temperature: 0.04}
teacher: {momentum: 0.99, final_momentum: 1, buffers: own}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.04}
schedule: {name: cosine, warmup_epochs: 0.3}
train: {epochs: 3, batch_size: 128, clip_grad_norm: 3}
ddp: {sync_batchnorm: true}
