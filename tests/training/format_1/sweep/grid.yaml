dataset: tests.training.toys.blobs
model: logistic
batch_size: 8
steps: 6
eval_every: 3
device: cpu
grid:
  gar: [median, centered_clipping, nnm+dnc, bulyan]
  attack: [none, ipm]
