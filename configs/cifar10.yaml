# ignite's CIFAR-10 recipe. Unpack cifar-10-binary.tar.gz (Krizhevsky, 2009) into data/cifar10/.
name: cifar10
seed: 543
data:
  format: cifar10
  path: ../data/cifar10
  augment: [pad_crop, flip]
  pad: 4
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {name: resnet18}
optimizer: {name: sgd, lr: 0.4, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: linear, warmup_epochs: 4}
train: {epochs: 24, batch_size: 512, drop_last: true}
eval: {every_epochs: 3}
checkpoint: {every_steps: 1000, keep: 2}
