# The seesaw paper's comparison, with the reversed form of its attack.
workers: 11
byzantine: 4
model: cnn
optimizer: adam
lr: 0.001
batch_size: 64
epochs: 10
checkpoint_every: 1000

grid:
  gar: [mean, krum, median, geometric_median, hc_krum]
  attack: [none, norm, seesaw, seesaw_reverse]
  seed: [0, 1, 2]
