# SwAV with a momentum teacher on Fashion-MNIST: no labels, and a k-NN vote judges the features.
name: swav
seed: 543
data:
  format: idx
  path: ../data/fashion-mnist
  augment: [resized_crop, flip, jitter]
  min_area: 0.7
  mean: 0.286
  std: 0.353
model: {name: convnet}
loss: {name: swav, outputs: 256, temperature: 0.1, teacher_temperature: 0.05}
teacher: {momentum: 0.99, buffers: copy}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.04}
schedule: {name: cosine, warmup_epochs: 0.3}
train: {epochs: 3, batch_size: 128}
ddp: {sync_batchnorm: true}
