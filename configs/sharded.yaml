# The options that save memory and traffic, together, on the built-in data.
name: sharded
data: {format: generated, augment: [pad_crop], pad: 2}
model: {name: convnet}
loss: {learn_temperature: true, label_smoothing: 0.05}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.01, zero: true}
train: {epochs: 2, batch_size: 64, accumulate: 2, precision: bf16, clip_grad_norm: 1}
ddp: {sharded: true, grad_compress: bf16, sync_batchnorm: true}
launch: {nproc_per_node: 2}
